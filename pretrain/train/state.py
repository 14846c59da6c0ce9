"""Initialises, loads and copies out a model's weights and optimizer state."""

from contextlib import ExitStack
from pathlib import Path

from pretrain.checkpoint.reader import StateReader, UntrainedState
from pretrain.checkpoint.slices import KINDS, TensorSlice, in_blocks
from pretrain.hf.folder.reader import ModelFolder
from pretrain.tables.host_shards import HostShards
from pretrain.tables.touched_update import TouchedUpdate
from pretrain.train.build import ShardedModel
from pretrain.train.start import initialization
from pretrain.train.start.graft import grafted_roles


def initialize_weights(model: ShardedModel, seed: int) -> None:
    for optimizer in model.optimizers:
        for weight in optimizer.weights:
            for part in optimizer.slices_of(weight, "weights"):
                if weight.role.starts_as_built:
                    initialization.initialize_as_built(part, model.decoder.arch, seed)
                else:
                    initialization.initialize(part, weight.role, seed)
        optimizer.copy_master_weights()


def forget_training(model: ShardedModel) -> None:
    """Leaves it as it was built."""
    model.backbone.load(UntrainedState().fill, 0)
    for tables in model.tables:
        tables.update.load(UntrainedState(), 0)


def load_checkpoint(model: ShardedModel, folder: Path, updates: int) -> None:
    reader = StateReader(folder)
    model.backbone.load(reader.fill, updates)
    for tables in model.tables:
        tables.update.load(reader, updates)


def host_state(model: ShardedModel, until_written: ExitStack | None = None) -> list[TensorSlice]:
    """This rank's shards for a checkpoint, which later steps do not change.

    With `until_written`, host tables are not copied, and training keeps their old rows until that is closed.
    """
    model.wait()
    slices = [part for kind in KINDS for part in model.backbone.slices(kind, primary_only=True)]
    live: list[TensorSlice] = []
    for tables in model.tables:
        if until_written and isinstance(tables.state, HostShards) and isinstance(tables.update, TouchedUpdate):
            blocks, release = tables.update.snapshot()
            until_written.callback(release)
            live += blocks
        else:
            slices += [part for kind in KINDS for part in tables.state.slices(kind, primary_only=True)]
            slices += tables.update.extra_slices()
    blocks = [block for part in slices for block in in_blocks(part)]
    copies = [block._replace(values=block.values.to("cpu", copy=True)) for block in blocks]
    # Every set of tables has the same history of updates, which is stored once.
    return list({(part.key, part.offset): part for part in (*copies, *live)}.values())


def import_weights(model: ShardedModel, folder: ModelFolder, seed: int) -> None:
    """What the directory lacks is being grafted."""
    grafted = grafted_roles(model.decoder.arch, folder.has)
    for optimizer in model.optimizers:
        for weight in optimizer.weights:
            for part in optimizer.slices_of(weight, "weights"):
                if folder.has(weight.name):
                    folder.fill(in_blocks(part))
                else:
                    initialization.initialize(part, grafted[weight.name], seed)
        optimizer.copy_master_weights()
