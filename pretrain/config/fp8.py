"""What `train.precision: fp8` needs of the machine and of the model."""

import importlib.util

from pretrain.common.errors import UserError
from pretrain.config.attention_kernel import HOPPER
from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.part import Form

# FP8 kernels take only matrices whose sides are multiples of this.
ALIGNMENT = 16


def require_fp8_device(config: RunConfig, generation: int | None) -> None:
    """A CPU emulates it."""
    if config.train.precision == "fp8" and generation is not None and generation < HOPPER:
        raise UserError("train.precision 'fp8' needs an H100, an H800 or a newer GPU. Set it to bf16.")


def require_torchao(config: RunConfig) -> None:
    if config.train.precision == "fp8" and importlib.util.find_spec("torchao") is None:
        raise UserError("train.precision 'fp8' needs torchao. Install it with pip, or set train.precision to bf16.")


def why_not_fp8(arch: Architecture, tensor_ranks: int, tokens: int) -> str | None:
    """`tokens` are those of a product: a micro-batch's on one rank."""
    if tokens % ALIGNMENT:
        return f"a rank has {tokens} tokens in a micro-batch"
    for part in dict.fromkeys(arch.parts):
        for name, weight in part.weights.items():
            if weight.form in (Form.NORM, Form.SPLIT, Form.OTHER):
                continue
            outputs, inputs = weight.shape
            splits = {Form.COLUMN: tensor_ranks, Form.KV_HEADS: min(tensor_ranks, weight.heads)}
            shape = outputs // splits.get(weight.form, 1), inputs // (tensor_ranks if weight.form is Form.ROW else 1)
            if any(side % ALIGNMENT for side in shape):
                return f"a rank's {name} is {shape[0]} × {shape[1]}"
    return None
