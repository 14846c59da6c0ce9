"""A mixture of SwiGLU experts, of which each token takes the top k. No token is ever dropped."""

from dataclasses import dataclass, replace

from pretrain.model.spec.mlp import MLPSpec
from pretrain.model.spec.part import Computing, Part, Weight
from pretrain.model.spec.roles import MATRIX, OptimizerGroup, Role, SumOver

EXPERT_MATRICES = replace(MATRIX, is_expert=True)
# Every tensor rank routes all tokens, and sees the gradient of only its own experts.
ROUTER = replace(MATRIX, sum_over=SumOver.ALL)
# By the kind of balance, the router's buffer and its first value: each expert's load in the last step over the mean
# load, or what is added to its score when experts are chosen.
BALANCE_BUFFERS = {"loss": ("load", 1.0), "bias": ("choice_bias", 0.0)}


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(Part):
    hidden_size: int
    num_experts: int
    per_token: int
    expert_size: int
    # The shared experts, side by side.
    shared: MLPSpec | None
    router: str
    renormalises: bool
    scale: float
    balance: str

    @property
    def balance_buffer(self) -> str:
        return BALANCE_BUFFERS[self.balance][0]

    @property
    def weights(self) -> dict[str, Weight]:
        """An expert's gate lies above its up projection, as in transformers."""
        count, hidden, size = self.num_experts, self.hidden_size, self.expert_size
        buffer = Role(OptimizerGroup.VECTOR, initial_value=BALANCE_BUFFERS[self.balance][1], is_buffer=True)
        return {
            "router": Weight((count, hidden), ROUTER),
            self.balance_buffer: Weight((count,), buffer),
            "gate_up_proj": Weight((count, 2 * size, hidden), EXPERT_MATRICES),
            "down_proj": Weight((count, hidden, size), EXPERT_MATRICES),
            **{f"shared.{name}": weight for name, weight in (self.shared.weights if self.shared else {}).items()},
        }

    @property
    def experts(self) -> int:
        return self.num_experts

    @property
    def product_flops(self) -> int:
        """Of the active weights."""
        own = 2 * self.hidden_size * (self.num_experts + 3 * self.per_token * self.expert_size)
        return own + (self.shared.product_flops if self.shared else 0)

    def activation_bytes(self, computing: Computing) -> float:
        """Each chosen expert's copy of the input and its inner values, and the router's scores and sorting."""
        inner = 2 if computing.is_selective else 3 if computing.is_compiled else 5
        values = self.per_token * (self.hidden_size + inner * self.expert_size) / computing.tensor_ranks
        routing = 8 * self.num_experts + 48 * self.per_token
        return (
            values * computing.value_bytes + routing + (self.shared.activation_bytes(computing) if self.shared else 0)
        )

    def elementwise_values(self, is_backward: bool) -> int:
        """The copies are sorted by expert and back, and then summed."""
        own = self.per_token * (5 * self.hidden_size + (5 if is_backward else 3) * self.expert_size)
        return own + (self.shared.elementwise_values(is_backward) if self.shared else 0)

    @property
    def recomputed_values(self) -> int:
        return 3 * self.per_token * self.expert_size + (self.shared.recomputed_values if self.shared else 0)

    def why_not_tensor_size(self, ranks: int) -> str | None:
        if self.num_experts % ranks:
            return f"does not divide model.num_experts {self.num_experts}"
        if self.shared and self.shared.why_not_tensor_size(ranks):
            return f"does not divide the shared experts' size, {self.shared.intermediate_size}"
        return None
