"""Ties each artefact to what it was made from. docs/explanation/safety.md describes the chain.

An artefact records its origin: a digest for each input, by a name that messages can show. Whoever reuses it works out
the origin that it would have today, and compares the two with `differences`.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.common.json_files import Stored, read_stored

Origin = Mapping[str, Any]

RECORD, RECORD_FORMAT_VERSION = "provenance.json", 1
# Entries that end so are not hashes but what some code computes, whose last digits depend on the CPU.
CODE_SUFFIX, CODE_TOLERANCE = " code", 1e-5
MODEL_CODE, CONTEXT_CODE = f"model{CODE_SUFFIX}", f"long-context model{CODE_SUFFIX}"
# Entries that end so are digests of a plugin's code.
SOURCE_SUFFIX = " source"
# Of Megatron files from elsewhere, whose fingerprint covers only samples.
DATA_CHECKSUM = "data checksum"
HASHING_THREADS = 8


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def checksum_of_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def checksums_in(folder: Path, names: Iterable[str]) -> dict[str, str]:
    ordered = sorted(names)
    return dict(zip(ordered, checksums(folder / name for name in ordered), strict=True))


def checksums(paths: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return list(pool.map(checksum, paths))


def files_digest(paths: Iterable[Path]) -> str:
    """It depends on the files' contents and order, and not on where they are."""
    return digest(checksums(paths))


def changed_files(folder: Path, recorded: Mapping[str, Any]) -> dict[str, str]:
    """For each file that is not as recorded, a phrase that names it and says why."""
    found = checksums_in(folder, (name for name in recorded if (folder / name).is_file()))
    return {
        name: f"{name} does not match its checksum" if name in found else f"{name} is missing"
        for name in recorded
        if found.get(name) != recorded[name]
    }


def differences(recorded: Origin, current: Origin, then: str = "before", now: str = "now") -> list[str]:
    """A line for each entry that differs. One that either side lacks is unknown, as in what older releases stored."""
    lines = []
    for key in (key for key in current if key in recorded):
        if not key.endswith(CODE_SUFFIX) and recorded[key] != current[key]:
            lines.append(f"{key}: {_brief(recorded[key])} {then}, {_brief(current[key])} {now}")
        elif key.endswith(CODE_SUFFIX) and not _same_outputs(recorded[key], current[key]):
            lines.append(f"{key}: it computes something else {now} than {then}")
    return lines


def require_same(recorded: Origin, current: Origin, problem: str, advice: str, then: str = "before") -> None:
    if lines := differences(recorded, current, then):
        raise UserError(f"{problem}:{indented(lines)}\n{advice}")


def indented(lines: Iterable[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def _same_outputs(first: Any, second: Any) -> bool:
    try:
        return all(math.isclose(a, b, abs_tol=CODE_TOLERANCE) for a, b in zip(first, second, strict=True))
    except (TypeError, ValueError, OverflowError):
        return False


def _brief(value: Any) -> str:
    if isinstance(value, str) and len(value) >= 32 and value.isalnum():
        return value[:12]
    if isinstance(value, list) and len(text := json.dumps(value)) > 200:
        return f"{len(value):,} entries, {text[:80]}...]"
    return json.dumps(value, ensure_ascii=False)[:200]


class _Record(Stored):
    kind: str
    made_from: dict[str, Any]
    files: dict[str, str]
    # Further files that we wrote. They may be edited or deleted without harm to the artefact.
    replaceable: dict[str, str] = {}
    # For an export, the settings that decide what its weights compute.
    computes: dict[str, Any] = {}


def write_record(
    path: Path,
    kind: str,
    origin: Origin,
    files: Mapping[str, str],
    replaceable: Mapping[str, str] | None = None,
    computes: Origin | None = None,
) -> None:
    """For an artefact of several files, which are given with their checksums."""
    content = {"format_version": RECORD_FORMAT_VERSION, "kind": kind, "made_from": origin, "files": files}
    optional = {"replaceable": replaceable, "computes": computes}
    write_json(path, content | {key: value for key, value in optional.items() if value})


def read_record(folder: Path, name: str = RECORD) -> dict[str, Any] | None:
    return read_stored(folder / name, RECORD_FORMAT_VERSION, _Record) if (folder / name).is_file() else None
