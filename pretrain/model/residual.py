"""How a sublayer reads the outputs before it: their plain sum, or AttnRes (arXiv 2603.15031)."""

import torch
from torch import Tensor, nn

from pretrain.model.spec.block import ResidualSpec
from pretrain.model.spec.part import Weight
from pretrain.model.weights import declare

# One running sum, after the embedding if the layers read that too; or, with AttnRes, the embedding and then a sum for
# each block of sublayers.
Stream = tuple[Tensor, ...]


class Residual(nn.Module):
    def forward(self, stream: Stream) -> Tensor:
        return stream[-1]

    def add(self, stream: Stream, output: Tensor) -> Stream:
        return (*stream[:-1], stream[-1] + output)


class AttnRes(Residual):
    def __init__(self, query: Weight, eps: float, opens_block: bool) -> None:
        super().__init__()
        self.weight, self.eps, self.opens_block = nn.Parameter(torch.empty(query.shape)), eps, opens_block
        declare(self, query.role)

    def forward(self, stream: Stream) -> Tensor:
        # Source by source, since autograd would keep a stack of them for every sublayer.
        shares = torch.stack([self._score(source) for source in stream]).softmax(0)[..., None]
        mixed = shares[0] * stream[0]
        for share, source in zip(shares[1:], stream[1:], strict=True):
            mixed = mixed.addcmul(share, source)
        return mixed.to(stream[0].dtype)

    def add(self, stream: Stream, output: Tensor) -> Stream:
        return (*stream, output) if self.opens_block else super().add(stream, output)

    def _score(self, source: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(source, dim=-1, dtype=torch.promote_types(source.dtype, torch.float32))
        return (source @ self.weight) * (length.square() / source.shape[-1] + self.eps).rsqrt()


def residual_for(spec: ResidualSpec, sublayer: int) -> Residual:
    if spec.query and spec.attnres_block_size:
        return AttnRes(spec.query, spec.norm_eps, sublayer % spec.attnres_block_size == 0)
    return Residual()
