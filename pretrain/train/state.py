"""A trainer's weights and Adam moments: drawn, loaded, or copied out."""

from pathlib import Path

from pretrain.checkpoint.pieces import KINDS, Piece
from pretrain.checkpoint.tensors import TensorReader
from pretrain.export.model_folder import ModelFolder
from pretrain.train import initial
from pretrain.train.build import Parts


def draw_weights(parts: Parts, seed: int) -> None:
    for engine in parts.engines:
        for piece in engine.pieces("weights"):
            initial.draw(piece, parts.decoder.arch, seed)
        engine.zero.publish_weights()


def load_checkpoint(parts: Parts, folder: Path, updates: int) -> None:
    reader = TensorReader(folder)
    for engine in parts.engines:
        reader.fill([piece for kind in KINDS for piece in engine.pieces(kind)])
        engine.zero.set_update_count(updates)
        engine.zero.publish_weights()


def host_copy(parts: Parts) -> list[Piece]:
    """This rank's share of a checkpoint, which later steps leave alone."""
    pieces = [piece for engine in parts.engines for kind in KINDS for piece in engine.pieces(kind, primary_only=True)]
    return [piece._replace(values=piece.values.to("cpu", copy=True)) for piece in pieces]


def import_weights(parts: Parts, folder: ModelFolder) -> None:
    for engine in parts.engines:
        folder.fill(engine.pieces("weights"))
        engine.zero.publish_weights()
