"""Arguments that several commands share."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from pretrain.common.files import user_path

Command = TypeVar("Command", bound=Callable[..., Any])


class UserPath(click.ParamType):
    name = "path"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if value == "":
            self.fail("The path is empty.", param, ctx)
        return user_path(value)


class Several(click.ParamType):
    """A comma-separated list. Repeated values are dropped."""

    name = "a,b"

    def __init__(self, each: click.ParamType) -> None:
        self._each = each

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        words = value.replace(",", " ").split()
        if not words:
            self.fail("Give at least one value.", param, ctx)
        return list(dict.fromkeys(self._each.convert(word, param, ctx) for word in words))


class Number(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


PATH = UserPath()
COUNT = click.IntRange(min=1)
COUNTS = Several(COUNT)
NAMES = Several(click.STRING)

CONFIG_HELP = "A JSON or YAML config file, the name of a preset such as ma_tiny, or a run directory."


def _trust_plugins(_context: click.Context, _option: click.Parameter, given: bool) -> None:
    if given:
        from pretrain.config.plugins import TRUST_VARIABLE

        os.environ[TRUST_VARIABLE] = "1"


trust_plugins = click.option(
    "--trust-plugins",
    is_flag=True,
    expose_value=False,
    callback=_trust_plugins,
    help="Run the plugins that a stored run or export comes with. They are Python code, and can do anything.",
)


def config(command: Command) -> Command:
    return click.option("--config", "name", required=True, metavar="C", help=CONFIG_HELP)(trust_plugins(command))


def optional_config(command: Command) -> Command:
    return click.option("--config", "name", metavar="C", help=CONFIG_HELP)(trust_plugins(command))


overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override one config key. This option can be repeated.",
)
allow_changes = click.option(
    "--allow-changes",
    is_flag=True,
    help="Resume with other optimizer settings, batch size, length, masking, precision or plugin code.",
)
from_step = click.option(
    "--from-step",
    type=click.IntRange(min=0),
    metavar="N",
    help="Go back to the checkpoint of step N, or with 0 to the start. Later checkpoints and metrics are set aside.",
)
out = click.option("--out", type=PATH, required=True, metavar="DIR", help="The output directory.")
site = click.option(
    "--site",
    type=PATH,
    metavar="FILE",
    help="The site file, which holds your cluster's Slurm settings.  [default: $PRETRAIN_SITE]",
)
