"""Arguments that several commands share."""

from pathlib import Path
from typing import Any

import click


class UserPath(click.ParamType):
    name = "path"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if value == "":
            self.fail("the path is empty.", param, ctx)
        return Path(value).expanduser()


class Several(click.ParamType):
    """Values with commas between them, each kept once."""

    name = "a,b"

    def __init__(self, each: click.ParamType) -> None:
        self._each = each

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        words = value.replace(",", " ").split()
        if not words:
            self.fail("give at least one value.", param, ctx)
        return list(dict.fromkeys(self._each.convert(word, param, ctx) for word in words))


PATH = UserPath()
COUNT = click.IntRange(min=1)
COUNTS = Several(COUNT)
NAMES = Several(click.STRING)

CONFIG_HELP = "A JSON file, or the name of a preset such as ma_tiny."
config = click.option("--config", "name", required=True, metavar="C", help=CONFIG_HELP)
optional_config = click.option("--config", "name", metavar="C", help=CONFIG_HELP)
overrides = click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change one setting.")
allow_changes = click.option(
    "--allow-changes", is_flag=True, help="Resume although the optimizer settings, batch or context differ."
)
out = click.option("--out", type=PATH, required=True, metavar="DIR", help="The folder to write.")
site = click.option("--site", type=PATH, metavar="FILE", help="The cluster's site file.  [default: $PRETRAIN_SITE]")
