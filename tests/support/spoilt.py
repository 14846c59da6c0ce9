"""A corpus in which chosen batches of a run are junk."""

import shutil

import numpy as np

from pretrain.data.phases import PhasedData
from pretrain.data.place import DataPlace
from tests.support.small import write_random_corpus


def write_long_corpus(folder, seed=0, documents=6000):
    """Its low IDs are the frequent ones."""
    shutil.rmtree(folder, ignore_errors=True)
    return write_random_corpus(folder, documents=documents, seed=seed, shuffled=False)


def spoil(config, steps):
    """Fills those steps' sequences with the rarest IDs. It must be the run's only pass over them."""
    data, rng = PhasedData(config), np.random.default_rng(0)
    for step in data.steps(0, 0, DataPlace()):
        if step.step > max(steps):
            return
        size, length = step.data.config.train.global_batch_size, step.data.config.data.seq_len
        for corpus, sequence in zip(
            *step.loader.order.at(step.position + np.arange(size * (step.step in steps))), strict=True
        ):
            with step.data.corpora[corpus].shards[0].path.open("r+b") as file:
                file.seek(2 * (sequence * length + 1))
                file.write(rng.integers(150, 301, length - 1).astype(np.uint16).tobytes())
