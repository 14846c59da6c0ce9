"""Identifies a plugin's part by the code that it can reach, without comments, layout or the file's other parts."""

import ast
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pretrain.common.errors import UserError
from pretrain.common.provenance import SOURCE_SUFFIX, digest
from pretrain.config.plugin_files import Plugin, copies_in, read_plugins
from pretrain.config.schema import CHOICES, RunConfig

REGISTERING_METHODS = {re.sub("[ -]", "_", kind): kind for kind in CHOICES}
PLAIN_BASES = {"nn.Module", "torch.nn.Module"}
# With any of these, code can reach a definition without naming it.
REFLECTION = {"globals", "locals", "vars", "eval", "exec", "sys", "inspect", "__subclasses__", "__globals__"}


def plugin_origin(config: RunConfig, plugins: Sequence[Plugin]) -> dict[str, str]:
    """Entries of the run's origin."""
    return {
        f"{kind} {name}{SOURCE_SUFFIX}": digest(
            sorted(digest(code) for plugin in plugins if (code := _reachable_code(plugin, kind, name)))
        )
        for kind, name in config.plugin_parts.items()
    }


def stored_plugin_origin(folder: Path, config: RunConfig) -> dict[str, str]:
    """From the copies in a run or a checkpoint. Empty if they are lost."""
    with suppress(UserError):
        return plugin_origin(config, read_plugins(copies_in(folder, config.plugins)))
    return {}


def syntax_digest(sources: Iterable[bytes]) -> str:
    return digest([_as_lists(ast.parse(source)) for source in sources])


def _reachable_code(plugin: Plugin, kind: str, name: str) -> Any:
    """None if the file registers only other parts."""
    try:
        module = ast.parse(plugin.source)
        for register in (
            statement
            for statement in module.body
            if isinstance(statement, ast.FunctionDef) and statement.name == "register"
        ):
            register.body = [line for line in register.body if _registered_part(line) in (None, (kind, name))]
            if not _as_lists(register.body):
                return None
        return _as_lists(_reachable(module.body))
    except (SyntaxError, ValueError, RecursionError):
        return plugin.source.hex()


def _registered_part(statement: ast.stmt) -> tuple[str, str] | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr=method), [ast.Constant(str(name)), *_])):
            return (REGISTERING_METHODS[method], name) if method in REGISTERING_METHODS else None
    return None


def _reachable(statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """All but the definitions that nothing reachable from `register` names."""
    used, kept = {"register"}, list[ast.stmt]()
    while True:
        found = [line for line in statements if not (names := _only_defines(line)) or names & used]
        if len(found) == len(kept):
            return list(statements) if used & REFLECTION else kept
        kept = found
        for node in (node for line in kept for node in ast.walk(line)):
            # A name in a string may be looked up.
            words = (getattr(node, field, None) for field in ("id", "attr", "value"))
            used |= {word for word in words if isinstance(word, str)}


def _only_defines(statement: ast.stmt) -> set[str]:
    """Empty if the statement may do more than give these names a value."""
    match statement:
        case ast.FunctionDef(name=name, decorator_list=[]):
            return {name}
        # Any other base class may keep a list of its subclasses.
        case ast.ClassDef(name, bases, [], decorator_list=[]) if set(map(ast.unparse, bases)) <= PLAIN_BASES:
            return {name}
        case ast.Assign([ast.Name(name)], value) if not any(isinstance(node, ast.Call) for node in ast.walk(value)):
            return {name}
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            return {(alias.asname or alias.name).partition(".")[0] for alias in aliases} - {"*"}
    return set()


def _as_lists(node: Any) -> Any:
    """Without docstrings. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_as_lists(item) for item in node if not _is_bare_string(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = ((field, value) for field, value in ast.iter_fields(node) if value is not None)
    return [type(node).__name__, *([field, listed] for field, value in fields if (listed := _as_lists(value)))]


def _is_bare_string(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
