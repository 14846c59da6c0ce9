"""The constructors that a model is built from. Tensor parallelism replaces them and nothing else."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn

from pretrain.model.dispatch import Dispatch, sort_by_expert
from pretrain.model.norm import RMSNorm
from pretrain.model.spec.part import Form, Weight
from pretrain.model.spec.roles import TABLE, ZERO_TABLE
from pretrain.model.spec.tables import TableSet
from pretrain.model.weights import OneWeight, declare


class Layers:
    """Plain torch layers, each holding a whole tensor."""

    def build(self, weight: Weight) -> nn.Module:
        """The module that holds a weight of any form but OTHER."""
        if weight.form is Form.NORM:
            return RMSNorm(weight)
        if weight.form is Form.SPLIT:
            self.split(module := OneWeight(weight), "weight")
            return module
        outputs, inputs = weight.shape
        if weight.form is Form.KV_HEADS:
            return declare(self.kv_heads(inputs, weight.heads, outputs // weight.heads), weight.role)
        kinds: dict[Form, Callable[[int, int], nn.Module]] = {
            Form.COLUMN: self.column,
            Form.ROW: self.row,
            Form.LINEAR: self.whole,
        }
        return declare(kinds[weight.form](inputs, outputs), weight.role)

    def table(self, tables: TableSet) -> nn.Module:
        return declare(self.embedding(*tables.shape), ZERO_TABLE if tables.starts_at_zero else TABLE)

    def column(self, inputs: int, outputs: int) -> nn.Module:
        """A projection whose outputs may be split between ranks."""
        return nn.Linear(inputs, outputs, bias=False)

    def row(self, inputs: int, outputs: int) -> nn.Module:
        """A projection that takes split inputs and gives whole outputs."""
        return nn.Linear(inputs, outputs, bias=False)

    def whole(self, inputs: int, outputs: int) -> nn.Module:
        """A projection that every rank holds whole."""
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

    def split(self, module: nn.Module, attribute: str) -> None:
        """Marks a weight whose first axis may be split between ranks."""

    def dispatch(self, chosen: Tensor, experts: int) -> Dispatch:
        """The way to the experts that are `chosen` [tokens, k], wherever those are."""
        return sort_by_expert(chosen, experts)

    def begin_terms(self, x: Tensor) -> Tensor:
        """Marks where a tensor leaves the residual stream for work of which each rank may do one term."""
        return x

    def sum_terms(self, term: Tensor) -> Tensor:
        """Marks where that work ends."""
        return term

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
