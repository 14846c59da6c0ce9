"""Takes a run back to an earlier step without deleting what came after it."""

import logging
import shutil
from pathlib import Path

from pretrain.checkpoint import store
from pretrain.common.files import write_bytes, writing
from pretrain.common.ownership import new_aside_folder
from pretrain.config.plugin_files import PLUGINS_FOLDER
from pretrain.runs.records import METRICS
from pretrain.runs.status import STATUS

log = logging.getLogger(__name__)


def set_aside(run: Path, step: int) -> None:
    """The new directory is laid out as a run, so it can be exported, compared or resumed."""
    later = [folder for saved_at, folder in store.checkpoints_in(run).items() if saved_at > step]
    aside = new_aside_folder(run)
    with writing(aside):
        (aside / "checkpoints").mkdir()
        for file in (run / name for name in (METRICS, "config.json", "starts.jsonl", STATUS)):
            if file.is_file():
                write_bytes(aside / file.name, file.read_bytes())
        if (run / PLUGINS_FOLDER).is_dir():
            shutil.copytree(run / PLUGINS_FOLDER, aside / PLUGINS_FOLDER)
        for folder in later:
            if folder.parent.resolve().is_relative_to(run.resolve()):
                folder.rename(aside / "checkpoints" / folder.name)
            else:  # the checkpoints are linked from another disk, where they must stay
                kept = folder.rename(folder.with_name(f"set-aside-{aside.name}-{folder.name}"))
                (aside / "checkpoints" / folder.name).symlink_to(kept.resolve())
    log.warning("The metrics and %d checkpoints after step %d are set aside in %s.", len(later), step, aside)
