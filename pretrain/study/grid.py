"""The points of a variant's grid."""

import hashlib
import itertools
import json
import re
from typing import Any

from pretrain.common.errors import UserError
from pretrain.config.effects import idle_keys
from pretrain.config.explain import known_keys
from pretrain.config.schema import RunConfig
from pretrain.study.spec import Grid, Spec, Variant, folder_name

# A value for each axis of a grid.
Point = dict[str, Any]

# With one of these, the lowest loss would go to the luckiest seed, the longest run or the easiest text.
NOT_SEARCHABLE = re.compile(r"seed|run_dir|(data|validation)(\..*)?|train(\.(tokens|steps|stop_at_step))?")


def keys_of(axis: str) -> list[str]:
    return [key.strip() for key in axis.split(",")]


def dotted_keys(settings: dict[str, Any]) -> set[str]:
    """A `set` may also nest its keys, as a config does."""
    nested = {f"{key}.{inner}" for key, value in settings.items() if isinstance(value, dict) for inner in value}
    return nested | {key for key, value in settings.items() if not isinstance(value, dict)}


def axes_of(spec: Spec, variant: Variant, config: RunConfig) -> Grid:
    """The variant's axes and the sweep's, without the keys that it sets itself or that do nothing in `config`."""
    decided = {key for axis in variant.grid for key in keys_of(axis)} | dotted_keys(variant.set)
    axes = [(keys_of(axis), values) for axis, values in variant.grid.items()]
    axes += [([k for k in keys_of(axis) if k not in decided], v) for axis, v in spec.grid.items()]
    searched = [key for keys, _ in axes for key in keys]
    for key in searched:
        if NOT_SEARCHABLE.fullmatch(key):
            raise UserError(
                f"A grid cannot search {key}, because its runs must share their seed, budget and text. Use seeds, a "
                "ladder or separate variants."
            )
        if searched.count(key) > 1:
            raise UserError(f"The grid of {variant.name} has {key} on two axes. Remove one of them.")
    # Searching one of these would repeat a run, and pass that off as tuning.
    idle = idle_keys(config, searched)
    used = [([key for key in keys if key not in idle], values) for keys, values in axes]
    # In the schema's order, so that a run's directory does not depend on where its axes were written.
    order = {key: number for number, key in enumerate(known_keys())}
    used = sorted((axis for axis in used if axis[0]), key=lambda axis: order.get(axis[0][0], 0))
    return {",".join(keys): _distinct(values) for keys, values in used}


def _distinct(values: list[Any]) -> list[Any]:
    return list({json.dumps(float(value) if type(value) is int else value): value for value in values}.values())


def points_of(axes: Grid) -> list[Point]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())] if axes else []


def settings_of(point: Point) -> dict[str, Any]:
    return {key: value for axis, value in point.items() for key in keys_of(axis)}


def describe(point: Point) -> str:
    return ", ".join(f"{axis_name(axis)} {_spelt(value)}" for axis, value in point.items())


def axis_name(axis: str) -> str:
    return " = ".join(key.removeprefix("optimizer.") for key in keys_of(axis))


def point_folder(point: Point) -> str:
    """It depends on the point alone, so that a wider grid finds the runs of a narrower one."""
    label = ",".join(f"{keys_of(axis)[0].rpartition('.')[2]}={_spelt(value)}" for axis, value in point.items())
    if re.fullmatch(r"[\w.,=+-]{,80}", label, re.ASCII):
        return label
    return f"{folder_name(label)[:40]}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
