"""What each checkpoint holds for an export's sake. It is read at the start, since it may be edited during the run."""

from pathlib import Path

from pretrain.checkpoint.store import TOKEN_CLASSES
from pretrain.common.files import text_bytes
from pretrain.data.tokenizer import read_files
from pretrain.hf.folder.companions import CHAT_TEMPLATE, inherited_files
from pretrain.train.job import Job


def carried_files(job: Job, token_classes: str | None) -> dict[int, dict[str, bytes]]:
    """By phase. Each has the chat template of the last conversations so far."""
    if job.directory is None:
        return {}
    folder, checkpoint = job.data.first.tokenizer_folder, job.start.checkpoint
    files = {f"tokenizer/{name}": content for name, content in (read_files(folder) if folder else {}).items()}
    files |= inherited_files(job.config, Path(checkpoint) if checkpoint else None)
    files |= {TOKEN_CLASSES: token_classes.encode()} if token_classes else {}
    template, by_phase = f"tokenizer/{CHAT_TEMPLATE}", {}
    if checkpoint and Path(checkpoint, template).is_file():  # it may be a parent's
        files[template] = Path(checkpoint, template).read_bytes()
    for number, data in job.data.phases.items():
        for corpus in data.corpora:
            files |= {template: text_bytes(corpus.chat_template)} if corpus.chat_template else {}
        by_phase[number] = dict(files)
    return by_phase
