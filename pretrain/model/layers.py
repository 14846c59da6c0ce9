"""The constructors that a model is built from. Tensor parallelism replaces them and nothing else."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn


class Layers:
    """Plain torch layers, each holding a whole tensor."""

    def column(self, inputs: int, outputs: int) -> nn.Module:
        """A projection whose outputs may be split between ranks."""
        return nn.Linear(inputs, outputs, bias=False)

    def row(self, inputs: int, outputs: int) -> nn.Module:
        """A projection that takes split inputs and gives whole outputs."""
        return nn.Linear(inputs, outputs, bias=False)

    def kv_heads(self, inputs: int, heads: int, head_dim: int) -> nn.Module:
        """A column projection to KV heads, of which there may be fewer than ranks."""
        return self.column(inputs, heads * head_dim)

    def logits(self, inputs: int, vocab_size: int) -> nn.Module:
        return self.column(inputs, vocab_size)

    def embedding(self, vocab_size: int, width: int) -> nn.Module:
        return nn.Embedding(vocab_size, width)

    def tied_embedding(self, vocab_size: int, width: int) -> nn.Module:
        """An embedding whose matrix also gives the logits."""
        return self.embedding(vocab_size, width)

    def fuse(self, projections: Sequence[nn.Module]) -> None:
        """Declares that these column projections read the same input, so that one product may serve them all."""

    def project(self, x: Tensor, projections: Sequence[nn.Module]) -> Iterable[Tensor]:
        """The output of each of the projections that were given to `fuse`."""
        return [projection(x) for projection in projections]

    def project_own(self, x: Tensor, projection: nn.Module) -> Tensor:
        """A column projection of an input whose gradient stays each rank's own term of the sum."""
        return projection(x)

    def scatter_tokens(self, x: Tensor) -> Tensor:
        """Marks where a tensor joins the residual stream, whose tokens may be split between ranks."""
        return x

    def gather_tokens(self, x: Tensor) -> Tensor:
        """Marks where the residual stream ends."""
        return x
