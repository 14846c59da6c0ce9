"""The shipped example, copied out of the checkout, with a line that shows whenever it is run."""

from tests.support.forking import ROOT
from tests.support.small import NGRAMS

MODEL_PARTS = [*NGRAMS, "model.memory_mix=gated", "model.ngram_index=skipgram"]
TRAINING_PARTS = ["optimizer.name=lion", "optimizer.matrix_lr_scale=0.2", "optimizer.schedule=inverse_sqrt"]
HAS_RUN = "the plugin has run"


def write_example(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text((ROOT / "examples" / "plugin.py").read_text() + f'\n\nprint("{HAS_RUN}", flush=True)\n')
    return path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
