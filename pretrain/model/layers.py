"""The constructors that a model is built from. Tensor parallelism replaces them and nothing else."""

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

    def copy_to_tensor_ranks(self, hidden: Tensor) -> Tensor:
        """Marks the input that a sublayer's column projections share."""
        return hidden
