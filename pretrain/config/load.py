"""Loads a config: the defaults, then a file and its parents, then the command line."""

import difflib
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from pretrain.common.errors import UserError
from pretrain.common.files import bundled, user_path
from pretrain.common.json_files import JSON_ERRORS, MAX_NESTING, bounded_int, check_format_version, is_too_deep
from pretrain.common.yaml_files import read_settings
from pretrain.config.explain import explain, takes_text
from pretrain.config.fields import Section
from pretrain.config.plugin_files import copies_in
from pretrain.config.plugins import use_plugins_of
from pretrain.config.schema import RUN_FORMAT_VERSION, DataConfig, RunConfig
from pretrain.config.stored import OWN_CONFIGS, is_own_config, is_run, keeps_plugin_copies, read_own_config

AnySection = TypeVar("AnySection", bound=Section)

# The keys of a pair are alternatives, so setting one removes an inherited value of the other.
ALTERNATIVES = [
    ("train", "tokens", "steps"),
    ("train", "init_from", "branch_from"),
    ("data", "path", "blend"),
    ("data", "tokenizer", "train_tokenizer"),
]
NOT_PRESETS = ("base", "sweeps")


def presets() -> dict[str, Path]:
    folder = bundled("configs")
    return {path.stem: path for path in sorted(folder.rglob("*.json")) if path.parent.name not in NOT_PRESETS}


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> RunConfig:
    """Load a file or a shipped preset, with `KEY=VALUE` overrides applied, and run its plugins."""
    config = read_config(name, overrides)
    use_plugins_of(config)
    return config


def read_config(name: str | Path, overrides: Sequence[str] = ()) -> RunConfig:
    """Runs no plugin."""
    path = _find(str(name), Path())
    settings = _merge({"run_dir": f"runs/{path.stem}"}, _read_with_parents(path, []))
    for override in overrides:
        settings = _merge(settings, _parse_override(override))
    return validate(settings, f"{path} with its --set values" if overrides else str(path))


def differing_keys(first: RunConfig, second: RunConfig) -> dict[str, tuple[Any, Any]]:
    """By dotted key, the two values."""
    one, other = _by_dotted_key(first), _by_dotted_key(second)
    return {key: (one[key], other[key]) for key in one if one[key] != other[key]}


def _by_dotted_key(config: RunConfig) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.model_dump().items():
        flat |= {f"{name}.{key}": own for key, own in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def config_arguments(name: str, overrides: Sequence[str]) -> list[str]:
    return ["--config", name, *(word for override in overrides for word in ("--set", override))]


def with_overrides(config: RunConfig, overrides: Sequence[str]) -> RunConfig:
    return validate(functools.reduce(_merge, map(_parse_override, overrides), config.model_dump()), "The settings")


def with_changes(config: RunConfig, changes: Mapping[str, Any]) -> RunConfig:
    return with_overrides(config, as_overrides(changes))


def as_overrides(changes: Mapping[str, Any]) -> list[str]:
    plain = json.loads(json.dumps(dict(changes), default=_as_json))
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in plain.items()]


def _as_json(value: Any) -> Any:
    """A script's paths and NumPy numbers."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def extending(name: str, overrides: Sequence[str], folder: Path) -> dict[str, Any]:
    """The contents of a config file in `folder` that is the config `name` with `overrides`."""
    path = user_path(name)
    parent = os.path.relpath(path.resolve(), folder.resolve()) if path.is_file() or is_run(path) else name
    return functools.reduce(_merge, map(_parse_override, overrides), {"extends": parent})


def with_data_flags(data: DataConfig | None, flags: dict[str, Any]) -> DataConfig:
    inherited = data.model_dump() if data else {}
    if "source" in flags:
        inherited |= {"subset": None, "revision": None}
    return validate_section(DataConfig, _merge(inherited, flags, "data"), "The options")


def validate(settings: dict[str, Any], origin: str) -> RunConfig:
    return validate_section(RunConfig, settings, origin)


def validate_section(schema: type[AnySection], settings: dict[str, Any], origin: str) -> AnySection:
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        raise UserError(explain(error, schema, origin)) from None


def _find(name: str, folder: Path) -> Path:
    path = folder / user_path(name)
    if path.is_file() or is_own_config(path):
        return path
    shipped = presets()
    # `configs/NAME.json` is how the docs spell a preset, and an installed wheel has no such directory.
    bare = name.removeprefix("configs/").removeprefix("ablations/").removesuffix(".json")
    if bare in shipped:
        return shipped[bare]
    if is_run(path):
        return path / "config.json"
    nearest = difflib.get_close_matches(path.stem, shipped, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The presets are {', '.join(shipped)}."
    raise UserError(f"There is no config file {path} and no preset of that name. {hint}")


def _read_with_parents(path: Path, children: list[Path]) -> dict[str, Any]:
    if path.resolve() in [child.resolve() for child in children]:
        chain = " -> ".join(map(str, [*children, path]))
        raise UserError(f'These configs extend each other in a cycle: {chain}. Remove one "extends".')
    if len(children) > MAX_NESTING:
        raise UserError(f"{children[0]} is at the end of more than {MAX_NESTING} configs that extend each other.")
    settings = read_own_config(path) if is_own_config(path) else nested(read_settings(path), path)
    if "format_version" in settings:
        check_format_version(settings, RUN_FORMAT_VERSION, path)
    parent = settings.pop("extends", None)
    if not isinstance(parent, str | None):
        raise UserError(f'{path}: "extends" takes one file or preset name, not {json.dumps(parent)}.')
    if parent is not None:
        settings = _merge(_read_with_parents(_find(parent, path.parent), [*children, path]), settings)
    is_stored = path.name in OWN_CONFIGS and keeps_plugin_copies(path.parent)
    if is_stored and isinstance(entries := settings.get("plugins"), str | list):
        # Whatever a stored config names, it can run only its run's copies, and those only when the user asks.
        settings["plugins"] = copies_in(path.parent, [entries] if isinstance(entries, str) else map(str, entries))
    return settings


def nested(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """A file may spell a key with dots, as --set does."""
    whole: dict[str, Any] = {}

    def put(parts: list[str], value: Any) -> None:
        if isinstance(value, dict) and value:
            for key, inner in value.items():
                put([*parts, *key.split(".")], inner)
            return
        if len(parts) > MAX_NESTING:
            raise UserError(f"{path} is nested more than {MAX_NESTING} levels deep.")
        section = whole
        for part in parts[:-1]:
            section = section.setdefault(part, {}) if isinstance(section, dict) else section
        if not isinstance(section, dict) or parts[-1] in section:
            raise UserError(f"{path} sets {'.'.join(parts)} twice. Remove one of them.")
        section[parts[-1]] = value

    if settings:
        put([], settings)
    return whole


def _merge(base: dict[str, Any], changes: dict[str, Any], section: str = "") -> dict[str, Any]:
    merged = dict(base)
    if "rope_type" in base and changes.get("rope_type", base["rope_type"]) != base["rope_type"]:
        merged = {}  # each type has keys of its own
    for owner, *pair in ALTERNATIVES:
        if owner == section and any(changes.get(key) is not None for key in pair):
            merged = {key: value for key, value in merged.items() if key not in pair}
    for key, value in changes.items():
        inherited = merged.get(key)
        both_sections = isinstance(value, dict) and isinstance(inherited, dict)
        merged[key] = _merge(merged[key], value, key) if both_sections else value
    return merged


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise UserError(f"--set takes KEY=VALUE, such as optimizer.lr=3e-4, not {override!r}.")
    value: Any
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text), parse_int=bounded_int)
    except json.JSONDecodeError:
        value = _list_of_names(text) or _number_or_text(text)
    except JSON_ERRORS:
        raise UserError(
            f"--set {key[:80]} has a value that is nested too deeply, or a number that is too long."
        ) from None
    if takes_text(key) and isinstance(value, int | float):
        value = text  # a directory may be called 2026
    for part in reversed(key.split(".")):
        value = {part: value}
    if is_too_deep(value):
        raise UserError(f"--set {key[:80]} is nested more than {MAX_NESTING} levels deep.")
    return dict(value)


def _list_of_names(text: str) -> list[str] | None:
    """A shell turns ["a","b"] into [a,b]."""
    is_list = re.fullmatch(r"\[ *[a-z]\w*( *, *[a-z]\w*)* *\]", text)
    return re.findall(r"\w+", text) if is_list else None


def _number_or_text(text: str) -> float | str:
    """People type .5 and 10_000, which JSON does not allow."""
    try:
        return float(text)
    except ValueError:
        return text
