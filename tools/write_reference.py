"""`make docs`: writes the config and command references from the descriptions in the code."""

import ast
import inspect
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from pretrain.cli.main import commands
from pretrain.cluster.site import Site
from pretrain.config.explain import sections_in
from pretrain.config.model_section import RopeScaling
from pretrain.config.schema import BlendEntry, RunConfig
from pretrain.plan.hardware import Speeds
from pretrain.study.spec import Spec

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. -->"
# An option that this many commands have is described once.
SHARED = 3


def descriptions(section: type[BaseModel]) -> dict[str, str]:
    """The docstring that follows each field."""
    body = ast.parse(inspect.getsource(section)).body[0].body
    return {
        field.target.id: following.value.value
        for field, following in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def values_of(key: str, field: FieldInfo) -> str:
    """The default, and then any other choices."""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    others = [f"`{choice}`" for choice in choices if choice != field.default]
    # The interpreter differs between machines.
    if field.is_required() or field.default in (None, [], {}) or key == "python":
        return f" ({', '.join(others)})" if others else ""
    default = field.default if isinstance(field.default, str) else json.dumps(field.default)
    return f" = `{default}`" + (f" (or {', '.join(others)})" if others else "")


def key_lines(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    described = descriptions(section)
    for name, field in section.model_fields.items():
        # The description of the key that takes one of these two is enough.
        inner = [nested for nested in sections_in(field.annotation) if nested not in (BlendEntry, RopeScaling)]
        if name in described or not inner:
            values = "" if inner else values_of(name, field)
            yield f"- `{prefix}{name}`{values}" + (f": {described[name]}" if name in described else "")
        for nested in inner:
            yield from key_lines(nested, f"{prefix}{name}{'[]' if 'list' in str(field.annotation) else ''}.")


def config_page() -> str:
    parts = [
        "# Config keys",
        NOTICE,
        "Each key is followed by any default. [Configs](../how-to/train.md#configs) shows how to set it.",
    ]
    for title, lines in itertools.groupby(key_lines(RunConfig), lambda line: re.match(r"- `(\w+\.)?", line)[1]):
        parts += [f"## {title.rstrip('.') if title else 'The run'}", "\n".join(lines)]
    for title, section in (("Site files", Site), ("Sweep files", Spec), ("Hardware files", Speeds)):
        parts += [f"## {title}", *filter(None, [section.__doc__]), "\n".join(key_lines(section))]
    return "\n\n".join(parts) + "\n"


def leaves(group: click.Group, path: str = "pretrain") -> Iterator[tuple[str, click.Command]]:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from leaves(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def option_lines(command: click.Command) -> dict[str, str]:
    """By the option's name."""
    context, lines = click.Context(command, show_default=True), {}
    for option in command.params:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            usage = re.sub(r" (INTEGER|FLOAT)( RANGE)?$", " N", record[0])
            text = re.sub(r"(; )?([\d.]+<=?)?x[<>]=?[\d.]+", "", record[1]).removesuffix("[]").replace("[; ", "[")
            lines[option.opts[0]] = f"- `{usage}`: {' '.join(text.split())}"
    return lines


def command_page() -> str:
    options = {name: option_lines(command) for name, command in leaves(commands)}
    counts = Counter(line for lines in options.values() for line in lines.values())
    shared: dict[str, str] = {}
    for line, count in counts.most_common():
        if count >= SHARED:
            shared.setdefault(re.search(r"--[\w-]+", line)[0], line)
    parts = [
        "# Commands",
        NOTICE,
        "Results go to standard output, and messages to standard error. Wrong input gives exit code 2.\n"
        "`python -m pretrain` is the same as `pretrain`, and `tools/` has five of the commands as scripts.",
        "## Shared options",
        "\n".join(shared.values()),
    ]
    for name, command in leaves(commands):
        arguments = command.collect_usage_pieces(click.Context(command))[1:]
        parts += [f"## `{' '.join([name, *arguments])}`", inspect.cleandoc(command.help or "")]
        parts.append("\n".join(line for line in options[name].values() if line not in shared.values()))
        if common := [f"`{option}`" for option, line in options[name].items() if line in shared.values()]:
            parts.append(f"Shared: {', '.join(common)}.")
    return "\n\n".join(filter(None, parts)) + "\n"


PAGES = {FOLDER / "config.md": config_page, FOLDER / "commands.md": command_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page(), encoding="utf-8")
