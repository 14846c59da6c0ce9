"""A small ladder of annealed runs."""

import json

from tests.support.commands import Job

STEP = 7 * 16
WSD = ["model.vocab_size=400", "optimizer.schedule=wsd", "optimizer.decay_fraction=0.3", "checkpoint.keep=1"]
LADDER = {
    "variants": [{"name": "a", "config": "small.json"}],
    "ladder": [{"name": "s", "tokens": [5 * STEP, 12 * STEP]}],
}


def write_sweep(folder, prepared, **keys):
    Job(folder, prepared, *WSD)
    (folder / "sweep.json").write_text(json.dumps(LADDER | keys))
    return folder / "sweep.json"
