"""A sweep file, and the runs that it stands for."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from pretrain.config.load import load_config, validate_section
from pretrain.config.schema import Count, CountOrZero, RunConfig, Section, Text
from pretrain.errors import UserError
from pretrain.files import bundled, read_json

MAX_RUNS = 10_000
Seeds = Annotated[list[CountOrZero], Field(min_length=1)]


class Variant(Section):
    name: Annotated[Text, Field(max_length=100)]
    config: Text
    set: dict[str, Any] = {}
    seeds: Seeds | None = None
    baseline: Text | None = None


class EvalSettings(Section):
    tasks: Annotated[list[Text], Field(min_length=1)] | None = None
    limit: Count | None = None


class NiahSettings(Section):
    lengths: Annotated[list[Count], Field(min_length=1)] = [1024, 2048, 4096]
    samples: Count = 500
    fill: Literal["stock", "exact"] = "stock"


class Spec(Section):
    variants: Annotated[list[Variant], Field(min_length=1)]
    seeds: Seeds | None = None
    set: dict[str, Any] = {}
    baseline: Text | None = None
    eval: EvalSettings | None = None
    niah: NiahSettings | None = None

    @model_validator(mode="after")
    def _names_fit(self) -> Self:
        names, folders = [v.name for v in self.variants], [folder_name(v.name).lower() for v in self.variants]
        if twice := [name for name, folder in zip(names, folders, strict=True) if folders.count(folder) > 1]:
            raise ValueError(f"the variants {twice[0]!r} and {twice[1]!r} would share a directory")
        for baseline in (self.baseline, *(variant.baseline for variant in self.variants)):
            if baseline and baseline not in names:
                raise ValueError(f"the baseline {baseline!r} is not a variant's name")
        if sum(len(variant.seeds or self.seeds or [0]) for variant in self.variants) > MAX_RUNS:
            raise ValueError(f"a sweep has at most {MAX_RUNS:,} runs")
        return self


class Run(NamedTuple):
    variant: Variant
    config: RunConfig


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("._-") or "run"


def load_spec(name: str) -> tuple[Spec, Path]:
    """A file, or the name of a shipped sweep."""
    shipped = {path.stem: path for path in sorted((bundled("configs") / "sweeps").glob("*.json"))}
    path = Path(name).expanduser()
    found = path if path.is_file() else shipped.get(name.removeprefix("configs/sweeps/").removesuffix(".json"))
    if found is None:
        raise UserError(f"There is no sweep file {name}. The shipped sweeps are {', '.join(shipped)}.")
    return validate_section(Spec, read_json(found), str(found)), found


def runs_of(spec: Spec, folder: Path, out: Path, overrides: Sequence[str]) -> list[Run]:
    """The sweep's settings, then the command line's, then the variant's own, which are what make it a variant."""
    runs = []
    for variant in spec.variants:
        name = str(folder / variant.config) if (folder / variant.config).is_file() else variant.config
        config = load_config(name, [*_overrides(spec.set), *overrides, *_overrides(variant.set)])
        if (variant.seeds or spec.seeds) and any(override.startswith("seed=") for override in overrides):
            raise UserError(
                "This sweep lists its own seeds, so --set seed would have no effect. Change the seeds in the sweep "
                "file."
            )
        for seed in dict.fromkeys(variant.seeds or spec.seeds or [config.seed]):
            run_dir = str(out.absolute() / f"{folder_name(variant.name)}-seed{seed}")
            runs.append(Run(variant, config.model_copy(update={"seed": seed, "run_dir": run_dir})))
    return runs


def _overrides(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]
