"""What a part of a block says of itself. The planner, layout checks, grafts, caches and exports ask only this."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from pretrain.model.spec.roles import OptimizerGroup, Role, SumOver, vector
from pretrain.model.spec.tables import TableSet


class Form(Enum):
    """The kind of module that holds a weight, which decides how tensor parallelism splits it."""

    # Projections that are split by their outputs, by their inputs, by KV head, and not at all.
    COLUMN = auto()
    ROW = auto()
    KV_HEADS = auto()
    LINEAR = auto()
    NORM = auto()
    # No projection, but split by its first axis as one is by its outputs.
    SPLIT = auto()
    # The part holds it in a module of its own.
    OTHER = auto()


class Weight(NamedTuple):
    # Of any rank. A matrix is [outputs, inputs], and more axes before those make a stack of matrices.
    shape: tuple[int, ...]
    role: Role
    form: Form = Form.OTHER
    # For a norm, and for a projection to KV heads.
    eps: float = 0.0
    heads: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return self.role.optimizer_group is OptimizerGroup.BLOCK_MATRIX


def norm(size: int, eps: float, sum_over: SumOver = SumOver.SEQUENCE) -> Weight:
    return Weight((size,), vector(1.0, sum_over), Form.NORM, eps)


class Cache(Enum):
    # transformers' own, and MA-Recall's.
    KV = auto()
    RECALL = auto()
    # That of an engine which shows the model only the new tokens.
    PAGED = auto()
    # vLLM's, which is paged too, but tells where each earlier token lies.
    SLOTTED = auto()

    @property
    def is_an_engines(self) -> bool:
        return self in (Cache.PAGED, Cache.SLOTTED)


class Computing(NamedTuple):
    """How one rank runs a block."""

    value_bytes: int
    tensor_ranks: int
    # The values of the residual stream that it holds for each token.
    stream: float
    is_compiled: bool
    # Whether the whole block is one compiled graph.
    is_fused: bool
    # Whether what a part computes through `Context.cheaply` is computed again, and not kept.
    is_selective: bool = False


@dataclass(frozen=True)
class Part:
    """The defaults are the cautious ones, so a new part is refused wherever it has not said that it works."""

    @property
    def weights(self) -> dict[str, Weight]:
        """By module name, without the tables."""
        raise NotImplementedError

    @property
    def tables(self) -> tuple[TableSet, ...]:
        return ()

    @property
    def product_flops(self) -> int:
        """Of a token's forward pass through the matrices."""
        return 2 * sum(weight.size for weight in self.weights.values() if weight.is_matrix)

    def activation_bytes(self, computing: Computing) -> float:
        """What the backward pass needs of each token."""
        raise NotImplementedError

    def elementwise_values(self, is_backward: bool) -> int:
        """What compiled kernels read and write for a token between the products, on all tensor ranks together."""
        return 0

    @property
    def recomputed_values(self) -> int:
        """Those of the forward pass that go through `Context.cheaply`."""
        return 0

    @property
    def reach(self) -> int:
        """How many tokens back it reads, other than by attention."""
        return 0

    @property
    def looks_back(self) -> bool:
        """Whether its forward pass uses `Context.lookback`."""
        return False

    @property
    def reads_embedding(self) -> bool:
        return False

    @property
    def has_auxiliary_loss(self) -> bool:
        """If so, it returns a loss for each token beside its output."""
        return False

    @property
    def is_llamas(self) -> bool:
        return False

    @property
    def experts(self) -> int:
        """How many it routes tokens to. If any, it returns a `Routing` beside its output."""
        return 0

    def why_not_tensor_size(self, ranks: int) -> str | None:
        """To follow `parallel.tensor N`."""
        return None if ranks == 1 else f"cannot split {self.label}"

    def why_not_context_size(self, ranks: int, tensor_ranks: int) -> str | None:
        """To follow `parallel.context N`. A part that reads other tokens only through its context needs nothing."""
        return None

    def why_not_cache(self, cache: Cache) -> str | None:
        return f"{self.label} reads the tokens before each new one" if self.reach and cache is Cache.PAGED else None

    def why_not_grafted(self, trained: "Part | None") -> str | None:
        """Why it would not start as `trained` does, or as nothing, if its new tables were zero."""
        return None if self == trained else f"{self.label} would change the trained model"

    def without_tables(self) -> "Part | None":
        """None for a part that is there only to read them."""
        return self

    @property
    def label(self) -> str:
        return type(self).__name__.removesuffix("Spec")


class Rope(NamedTuple):
    # How many of a head's channels it turns.
    size: int
    theta: float
    # Whether `rope_scaling` applies to it.
    scales: bool = True


@dataclass(frozen=True, kw_only=True)
class Mixer(Part):
    """The part of a block that mixes tokens. Its mask and rotation are made from these fields."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None

    @property
    def score_size(self) -> int:
        """The width of one head in the attention kernel."""
        return self.head_dim

    @property
    def query_groups(self) -> int:
        """How many query heads share a head of keys in that kernel."""
        return self.num_heads // self.num_kv_heads

    @property
    def attends(self) -> bool:
        return True

    @property
    def keeps_state(self) -> bool:
        """Whether it reads earlier tokens through `Context.recurrence`, in place of a mask and cached keys."""
        return False

    @property
    def state_flops(self) -> int:
        """Of a token's forward pass through that state."""
        return 0

    @property
    def recalls(self) -> bool:
        """Whether its values follow from keys and token IDs, so that MA-Recall need not cache them."""
        return False

    def why_not_context_size(self, ranks: int, tensor_ranks: int) -> str | None:
        if (self.attends or self.keeps_state) and self.num_heads // tensor_ranks % ranks:
            return f"does not divide the {self.num_heads // tensor_ranks} heads that each tensor-parallel rank has"
        return None

    def why_not_heads(self, ranks: int) -> str | None:
        if self.num_heads % ranks:
            return f"does not divide model.num_heads {self.num_heads}"
        if self.num_kv_heads % ranks and ranks % self.num_kv_heads:
            return f"neither divides nor is a multiple of model.num_kv_heads {self.num_kv_heads}"
        return None
