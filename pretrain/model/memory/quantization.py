"""Tables in 8 or 4 bits. Each head of a row has a scale, and a value is (code − (2^bits − 1) / 2) × scale."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

# The shares of a head's largest value that the outermost code may stand for. With 16 codes, clipping often pays.
RANGES = {8: (1.0,), 4: (1.0, 0.9, 0.8, 0.7, 0.6)}


class Quantized(NamedTuple):
    # uint8 [..., width × bits / 8]. At 4 bits, a byte's low half is in its head's first half, and its high half after.
    codes: Tensor
    # [..., heads]
    scales: Tensor


def quantize(rows: Tensor, head_dim: int, bits: int, dtype: torch.dtype) -> Quantized:
    """Each head takes the range that leaves the least squared error, given that its scale is stored in `dtype`."""
    heads, middle = rows.float().unflatten(-1, (-1, head_dim)), (2**bits - 1) / 2
    largest = heads.abs().amax(-1, keepdim=True)
    scales = torch.stack([largest * share / middle for share in RANGES[bits]]).to(dtype).float()
    codes = (heads / scales + middle).nan_to_num().round().clamp(0, 2**bits - 1)
    best = ((codes - middle) * scales - heads).square().sum(-1, keepdim=True).argmin(0, keepdim=True)
    codes, scales = codes.take_along_dim(best, 0)[0].to(torch.uint8), scales.take_along_dim(best, 0)[0]
    if bits == 4:
        low, high = codes.chunk(2, dim=-1)
        codes = low | high << 4
    return Quantized(codes.flatten(-2), scales[..., 0].to(dtype))


def dequantize(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """In the scales' dtype. A code's distance from the middle is exact even in bf16, so each value is rounded once."""
    codes = codes.unflatten(-1, (scales.shape[-1], -1))
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    return codes.to(scales.dtype).sub_((2**bits - 1) / 2).mul_(scales[..., None]).flatten(-2)


def quantized_shapes(rows: int, width: int, head_dim: int, bits: int) -> dict[str, tuple[int, ...]]:
    return {"codes": (rows, width * bits // 8), "scales": (rows, width // head_dim)}


class QuantizedTable(nn.Module):
    """Its tensors are buffers, because nothing can train them."""

    def __init__(self, rows: int, width: int, head_dim: int, bits: int) -> None:
        super().__init__()
        shapes, self.bits = quantized_shapes(rows, width, head_dim, bits), bits
        self.codes = nn.Buffer(torch.zeros(shapes["codes"], dtype=torch.uint8))
        self.scales = nn.Buffer(torch.zeros(shapes["scales"]))

    def forward(self, row_ids: Tensor) -> Tensor:
        codes, scales = (nn.functional.embedding(row_ids, part) for part in (self.codes, self.scales))
        return dequantize(codes, scales, self.bits)
