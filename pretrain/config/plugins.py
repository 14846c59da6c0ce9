"""Runs plugins, and decides whether the user has asked for that. docs/how-to/plugins.md describes them."""

import functools
import inspect
import os
import sys
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.files import user_path
from pretrain.config.plugin_files import PLUGINS_FOLDER, Plugin, read_plugins
from pretrain.config.schema import CHOICES, RunConfig
from pretrain.config.stored import keeps_plugin_copies
from pretrain.model.spec.plugin_parts import PluginPart
from pretrain.model.spec.plugins import LOADED, Parts

# What --trust-plugins sets, so that the processes which a command starts inherit it.
TRUST_VARIABLE = "PRETRAIN_TRUST_PLUGINS"


def is_trusted() -> bool:
    return os.environ.get(TRUST_VARIABLE) == "1"


def require_trust(owner: object, files: Sequence[Path]) -> None:
    if not is_trusted():
        raise UserError(
            f"{owner} comes with Python code of its own: {', '.join(map(str, files))}. If you trust that code, add "
            "--trust-plugins to run it."
        )


def stored_plugins(config: RunConfig) -> list[Path]:
    """Those that are a run's or a job's own copies. The user named the run, and perhaps has not seen them."""
    copies = [file for file in map(user_path, config.plugins) if file.parent.name == PLUGINS_FOLDER]
    return [file for file in copies if keeps_plugin_copies(file.parent.parent)]


def use_plugins_of(config: RunConfig) -> list[Plugin]:
    if stored := stored_plugins(config):
        require_trust(stored[0].parent.parent, stored)
    plugins = read_plugins(config.plugins)
    use_plugins(plugins, config.plugin_parts)
    for part in dict.fromkeys(config.model.architecture.parts):
        if isinstance(part, PluginPart) and part.plugin:
            with blaming(part.plugin.make):
                _ = part.weights  # its constructor runs here first, where a failure can name the line
    return plugins


def use_plugins(plugins: Sequence[Plugin], wanted: Mapping[str, str]) -> list[Plugin]:
    """Loads the `wanted` names, by their kind. Returns the plugins that they come from."""
    owners: dict[tuple[str, str], Plugin] = {}
    for plugin in plugins:
        for kind, name in _parts_of(plugin):
            if name in CHOICES[kind].built_in or (kind, name) in owners:
                other = f"in {owners[kind, name].path}" if (kind, name) in owners else "built in"
                raise UserError(f"{plugin.path} registers the {kind} {name!r}, which is {other} too. Rename it.")
            owners[kind, name] = plugin
    for kind, name in wanted.items():
        if (kind, name) not in owners:
            known = [*CHOICES[kind].built_in, *(registered for own_kind, registered in owners if own_kind == kind)]
            listed = ", ".join(known) or "the parts that the plugins register"
            raise UserError(f"{CHOICES[kind].key} {name!r} is not one of {listed}.")
        LOADED.by_name[kind, name] = _parts_of(owners[kind, name])[kind, name]
    return list(dict.fromkeys(owners[part] for part in wanted.items()))


@functools.cache
def _parts_of(plugin: Plugin) -> dict[tuple[str, str], Any]:
    """It runs the bytes that were read, which are the ones that a run keeps."""
    module, parts = types.ModuleType(f"pretrain_plugin_{plugin.name}"), Parts()
    module.__file__, module.__package__ = str(plugin.path), ""
    sys.modules[module.__name__] = module  # dataclasses and the compiler look for it there
    with naming_the_line(str(plugin.path)):
        exec(compile(plugin.source, plugin.path, "exec"), vars(module))
        if not callable(register := vars(module).get("register")):
            raise UserError(f"The plugin {plugin.path} has no function register(parts).")
        register(parts)
    return parts.by_name


@contextmanager
def naming_the_line(file: str, first_line: int = 1) -> Iterator[None]:
    """Turns an exception into a message with the last line of `file` that ran, or else with `first_line`."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        line = [first_line, *(number for frame, number in frames if frame.f_code.co_filename == file)][-1]
        cause = str(error) or "no message"
        if isinstance(error, SyntaxError) and error.filename in (file, None):
            line, cause = error.lineno or line, error.msg
        raise UserError(f"The plugin {file} failed at line {line}: {cause} ({type(error).__name__}).") from error


def blaming(function: Any) -> AbstractContextManager[None]:
    function = inspect.unwrap(getattr(function, "func", function))  # from a functools.partial, and from decorators
    function = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return naming_the_line(code.co_filename, code.co_firstlineno) if code else naming_the_line(repr(function))
