"""A product in FP8, through torchao. Its converter would pass over Megatron's layers, so they call this instead."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torchao.float8 import Float8LinearConfig, GemmInputRole
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic


def fp8_product(emulate: bool, compiled: bool = False) -> Callable[[Tensor, Tensor], Tensor]:
    """As `linear`, with one scale for each tensor.

    A scale that is a power of two changes no rounding but underflow, so a token barely depends on its micro-batch.
    """
    config = Float8LinearConfig(round_scales_to_power_of_2=True, emulate=emulate)
    kernels = Float8Linear(16, 16, bias=False, config=config, device="meta").linear_mm_config

    def cast(weight: Tensor) -> Tensor:
        return hp_tensor_to_float8_dynamic(
            weight, torch.float8_e4m3fn, kernels, gemm_input_role=GemmInputRole.WEIGHT, round_scales_to_power_of_2=True
        ).t()

    def in_fp8(x: Tensor, weight: Tensor) -> Tensor:
        # The compiler would keep every block's FP8 weights for the backward pass, which undoes their sharding.
        matrix = checkpoint(cast, weight, use_reentrant=False) if torch.compiler.is_compiling() else weight.t()
        return matmul_with_hp_or_float8_args.apply(x, matrix, kernels, config)

    # Uncompiled, each cast is a dozen kernels.
    in_training = torch.compile(in_fp8, dynamic=False) if compiled else in_fp8

    def product(x: Tensor, weight: Tensor) -> Tensor:
        """Validation scores the model as its export computes."""
        return in_training(x, weight) if torch.is_grad_enabled() else torch.nn.functional.linear(x, weight)

    return product
