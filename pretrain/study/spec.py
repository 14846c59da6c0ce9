"""A sweep file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pretrain.common.errors import UserError
from pretrain.common.files import bundled, user_path
from pretrain.common.yaml_files import read_settings
from pretrain.config.fields import Count, CountOrZero, Section, Text
from pretrain.config.load import validate_section

Seeds = Annotated[list[CountOrZero], Field(min_length=1)]
Name = Annotated[Text, Field(max_length=100)]
# Each axis is a config key, or several with commas between them that take the same value.
Grid = dict[Text, Annotated[list[Any], Field(min_length=1)]]


class Variant(Section):
    name: Name
    config: Text
    """A preset, or a path from the sweep file."""
    set: dict[str, Any] = {}
    """These keys are not searched."""
    grid: Grid = {}
    """Further axes, or other values for the sweep's."""
    seeds: Seeds | None = None
    baseline: Text | None = None
    first_rung_only: bool = False
    """Runs only the first size's first budget."""


class Size(Section):
    """One model size of a ladder. Each of its token budgets is a rung, and a grid is searched on the first."""

    name: Annotated[Text, Field(max_length=20)]
    set: dict[str, Any] = {}
    """These keys cannot also be in a grid or a variant's `set`."""
    tokens: Annotated[list[Count], Field(min_length=1)]
    """The budgets. A grid is searched on the first."""
    rates_from: Text | None = None
    """An earlier size, whose winner it takes instead."""


class EvalSettings(Section):
    tasks: Annotated[list[Text], Field(min_length=1)] | None = None
    """By default the paper's."""
    limit: Count | None = None
    steps: Annotated[list[Count], Field(max_length=1000)] = []
    """Earlier checkpoints to keep and score too, if the run has not passed them."""


class NiahSettings(Section):
    lengths: Annotated[list[Count], Field(min_length=1)] = [1024, 2048, 4096]
    samples: Count = 500
    fill: Literal["stock", "exact"] = "stock"


class Spec(Section):
    variants: Annotated[list[Variant], Field(min_length=1, max_length=10_000)]
    seeds: Seeds | None = None
    """A variant may have its own."""
    set: dict[str, Any] = {}
    """Config keys for all variants."""
    grid: Grid = {}
    """Values to try for each key. Keys joined by a comma take the same value."""
    ladder: Annotated[list[Size], Field(min_length=1, max_length=100)] | None = None
    anneal: bool = False
    """Under `wsd`, shorter budgets branch from the longest where their decay begins."""
    baseline: Text | None = None
    """A variant's name. A variant may have its own."""
    eval: EvalSettings | None = None
    """`{}` takes the paper's settings. Without the key, nothing is scored."""
    niah: NiahSettings | None = None
    """As `eval`, for the needle tasks."""

    @model_validator(mode="after")
    def _names_fit(self) -> Self:
        names = [variant.name for variant in self.variants]
        _require_own_folders("variants", names)
        for baseline in {self.baseline, *(variant.baseline for variant in self.variants)}:
            if baseline and baseline not in names:
                raise ValueError(f"the baseline {baseline!r} is not a variant's name")
        return self

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        sizes = self.ladder or []
        if self.anneal and not any(len(set(size.tokens)) > 1 for size in sizes):
            raise ValueError("anneal needs a ladder with several budgets for one size")
        _require_own_folders("sizes", [size.name for size in sizes])
        for number, size in enumerate(sizes):
            if size.rates_from not in (None, *(earlier.name for earlier in sizes[:number])):
                raise ValueError(f"rates_from {size.rates_from!r} is not the name of a size before {size.name!r}")
        return self

    @property
    def has_grid(self) -> bool:
        return bool(self.grid or any(variant.grid for variant in self.variants))


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("._-") or "run"


def _require_own_folders(kind: str, names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (folder := folder_name(name).lower()) in seen:
            raise ValueError(f"the {kind} {seen[folder]!r} and {name!r} would share a directory")
        seen[folder] = name


def load_spec(name: str) -> tuple[Spec, Path]:
    """A file, or the name of a shipped sweep."""
    shipped = {path.stem: path for path in sorted((bundled("configs") / "sweeps").glob("*.json"))}
    path = user_path(name)
    found = path if path.is_file() else shipped.get(name.removeprefix("configs/sweeps/").removesuffix(".json"))
    if found is None:
        raise UserError(f"There is no sweep file {name}. The shipped sweeps are {', '.join(shipped)}.")
    return validate_section(Spec, read_settings(found), str(found)), found
