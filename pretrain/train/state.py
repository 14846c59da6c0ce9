"""Initialises, loads and copies out a model's weights and optimizer state."""

from pathlib import Path

from pretrain.checkpoint.reader import StateReader
from pretrain.checkpoint.slices import KINDS, TensorSlice
from pretrain.export.model_folder import ModelFolder
from pretrain.train import initialization
from pretrain.train.build import ShardedModel


def initialize_weights(model: ShardedModel, seed: int) -> None:
    for optimizer in model.optimizers:
        for weight in optimizer.weights:
            for part in optimizer.slices_of(weight, "weights"):
                initialization.initialize(part, weight.role, seed)
        optimizer.copy_master_weights()


def load_checkpoint(model: ShardedModel, folder: Path, updates: int) -> None:
    reader = StateReader(folder)
    model.backbone.load(reader.fill, updates)
    if model.tables:
        model.tables.update.load(reader, updates)


def host_copy(model: ShardedModel) -> list[TensorSlice]:
    """This rank's shards for a checkpoint. They are copies, so later steps do not change them."""
    model.wait()
    slices = [part for held in model.optimizers for kind in KINDS for part in held.slices(kind, primary_only=True)]
    slices += model.tables.update.extra_slices() if model.tables else ()
    return [part._replace(values=part.values.to("cpu", copy=True)) for part in slices]


def import_weights(model: ShardedModel, folder: ModelFolder) -> None:
    for optimizer in model.optimizers:
        folder.fill(optimizer.slices("weights"))
        optimizer.copy_master_weights()
