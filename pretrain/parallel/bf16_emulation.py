"""bf16 products on x86 CPUs that have no bf16 instructions, where torch's own are many times slower than fp32.

Multiplying in fp32 and rounding once is the arithmetic that bf16 hardware does.
"""

import functools
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

OPERATORS = (
    "mm",
    "mm.out",
    "addmm",
    "addmm.out",
    "bmm",
    "bmm.out",
    "baddbmm",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


def lacks_bf16() -> bool:
    flags = Path("/proc/cpuinfo").read_text().split()
    return "sse2" in flags and "avx512_bf16" not in flags


@functools.cache
def emulate_bf16_matmuls() -> torch.library.Library:
    """For the rest of the process, compiled code included. The cache keeps the registration alive."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns of any replaced kernel
        for name in OPERATORS:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_widened, name, kernel), "CPU", with_keyset=True)
    return library


def _widened(name: str, kernel: Any, keyset: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keyset, *args, **kwargs)
    out = kwargs.pop("out", None)
    operator = getattr(torch.ops.aten, name.removesuffix(".out"))
    result = operator(*map(_wide, args), **{key: _wide(value) for key, value in kwargs.items()})
    if isinstance(result, Tensor):
        return result.bfloat16() if out is None else out.resize_(result.shape).copy_(result)
    if name.endswith("backward"):
        return tuple(gradient.bfloat16() for gradient in result)
    attended, log_sum_exp = result
    return attended.bfloat16(), log_sum_exp


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
