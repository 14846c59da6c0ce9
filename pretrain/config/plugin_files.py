"""A plugin as a file: where it is found, and the copies that runs, jobs and exports keep. Nothing here runs one."""

import importlib.util
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pretrain.common.errors import UserError
from pretrain.common.files import user_path, write_bytes
from pretrain.common.ownership import set_aside

# In a run, a checkpoint and a job.
PLUGINS_FOLDER = "plugins"
# An export is one flat directory.
EXPORTED_PREFIX = "plugin_"
MAX_PLUGIN_BYTES = 2**20


class Plugin(NamedTuple):
    name: str
    path: Path
    source: bytes


def plugin_name(entry: str) -> str:
    """For an entry of `plugins`. It can be imported, and names the copies."""
    return re.sub(r"\W", "_", Path(entry).name.removesuffix(".py"), flags=re.ASCII)


def read_plugins(entries: Iterable[str]) -> list[Plugin]:
    plugins: dict[str, Plugin] = {}
    for entry in dict.fromkeys(entries):
        plugin = read_plugin(plugin_name(entry), _file_of(entry))
        if (other := plugins.setdefault(plugin.name, plugin)).source != plugin.source:
            raise UserError(f"The plugins {other.path} and {plugin.path} have the same name. Rename one of them.")
    return list(plugins.values())


def read_plugin(name: str, path: Path) -> Plugin:
    if not path.is_file():
        raise UserError(f"There is no plugin file {path}.")
    if path.stat().st_size > MAX_PLUGIN_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_PLUGIN_BYTES >> 20} MiB for a plugin.")
    return Plugin(name, path, path.read_bytes())


def _file_of(entry: str) -> Path:
    if entry.endswith(".py"):
        return user_path(entry)
    try:
        spec = importlib.util.find_spec(entry) if all(map(str.isidentifier, entry.split("."))) else None
    except ModuleNotFoundError:
        spec = None
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise UserError(f"The plugin {entry} is neither a file whose name ends in .py nor an installed Python module.")
    return Path(str(spec.origin))


def copies_in(folder: Path, entries: Iterable[str]) -> list[str]:
    """The entries that stand for the copies which `write_copies` left in `folder`."""
    return [str(folder / PLUGINS_FOLDER / f"{plugin_name(entry)}.py") for entry in entries]


def write_copies(folder: Path, plugins: Sequence[Plugin]) -> None:
    for plugin in plugins:
        copy = folder / PLUGINS_FOLDER / f"{plugin.name}.py"
        copy.parent.mkdir(exist_ok=True)
        if copy.exists() and copy.read_bytes() != plugin.source:
            set_aside(copy.parent, [copy.name], "another version takes its place")
        write_bytes(copy, plugin.source)


def exported_plugins(folder: Path) -> list[Plugin]:
    files = sorted(folder.glob(f"{EXPORTED_PREFIX}*.py"))
    return [read_plugin(plugin_name(file.name).removeprefix(EXPORTED_PREFIX), file) for file in files]
