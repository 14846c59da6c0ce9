"""When an earlier export may be replaced."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pretrain.checkpoint import store
from pretrain.common.errors import UserError
from pretrain.common.ownership import SET_ASIDE, files_in, own_files, require_ours, set_aside
from pretrain.common.provenance import read_record
from pretrain.hf.export.sources import is_run_or_checkpoint
from pretrain.hf.folder.origin import is_as_exported


def require_free(out: Path, source: Path, overwrite: bool) -> None:
    """`overwrite` is consent to lose an earlier export, but not what has been done to it since."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    is_model = out.is_dir() and any(out.glob("*.safetensors")) and not is_run_or_checkpoint(out)
    if not is_model or source.resolve().is_relative_to(out.resolve()):
        raise UserError(f"{out} exists and is not an earlier export, or is the source itself. Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} already holds a model. Choose another --out, or add --overwrite.")
    recorded = (read_record(out) or {}).get("files", {})
    # Also what would pass for a part of the new model.
    beside = [name for name in files_in(out) if Path(name).match("*.safetensors") or "chat_template" in name]
    require_ours(out, [*recorded, *(name for name in sorted(beside) if not name.startswith(SET_ASIDE))], own_files(out))


def make_room(export: Path, sources: Iterable[Path]) -> None:
    """Before an export that the user did not ask for. `sources` are runs and checkpoints that it may have come from."""
    if not export.exists():
        return
    if not is_as_exported(export):
        set_aside(export.parent, [export.name], "it is not as pretrain wrote it")
        return
    wanted = (read_record(export) or {})["made_from"].get("checkpoint")
    origins = (checkpoint for checkpoint in _checkpoints(sources) if store.digest_of(checkpoint) == wanted)
    if not any(store.damage(checkpoint) is None for checkpoint in origins):
        set_aside(export.parent, [export.name], "its checkpoint is gone, so it may be the only copy of those weights")


def _checkpoints(sources: Iterable[Path]) -> Iterator[Path]:
    for source in sources:
        yield source
        for run in (source, *source.glob(f"{SET_ASIDE}/*")):
            yield from store.checkpoints_in(run).values()
