"""Initialises, loads and copies out a model's weights and Adam moments."""

from pathlib import Path

from pretrain.checkpoint.slices import KINDS, TensorSlice
from pretrain.checkpoint.tensors import TensorReader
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
    reader = TensorReader(folder)
    for optimizer in model.optimizers:
        reader.fill([part for kind in KINDS for part in optimizer.slices(kind)])
        optimizer.set_update_count(updates)
        optimizer.copy_master_weights()


def host_copy(model: ShardedModel) -> list[TensorSlice]:
    """This rank's shards for a checkpoint. They are copies, so later steps do not change them."""
    slices = [
        part for optimizer in model.optimizers for kind in KINDS for part in optimizer.slices(kind, primary_only=True)
    ]
    return [part._replace(values=part.values.to("cpu", copy=True)) for part in slices]


def import_weights(model: ShardedModel, folder: ModelFolder) -> None:
    for optimizer in model.optimizers:
        folder.fill(optimizer.slices("weights"))
        optimizer.copy_master_weights()
