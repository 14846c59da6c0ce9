"""The SwiGLU feed-forward."""

from dataclasses import dataclass

from pretrain.model.spec.part import Computing, Form, Part, Weight
from pretrain.model.spec.roles import MATRIX


@dataclass(frozen=True)
class MLPSpec(Part):
    hidden_size: int
    intermediate_size: int

    @property
    def weights(self) -> dict[str, Weight]:
        up = Weight((self.intermediate_size, self.hidden_size), MATRIX, Form.COLUMN)
        down = Weight((self.hidden_size, self.intermediate_size), MATRIX, Form.ROW)
        return {"gate_proj": up, "up_proj": up, "down_proj": down}

    def activation_bytes(self, computing: Computing) -> float:
        """Eager code also keeps the SiLU's result."""
        kept = 2 if computing.is_selective else 3 if computing.is_compiled else 4
        return kept * self.intermediate_size / computing.tensor_ranks * computing.value_bytes

    def elementwise_values(self, is_backward: bool) -> int:
        return (5 if is_backward else 3) * self.intermediate_size

    @property
    def recomputed_values(self) -> int:
        return self.elementwise_values(is_backward=False)

    @property
    def is_llamas(self) -> bool:
        return self == MLPSpec(self.hidden_size, self.intermediate_size)

    def why_not_tensor_size(self, ranks: int) -> str | None:
        if self.intermediate_size % ranks:
            return f"does not divide model.intermediate_size {self.intermediate_size}"
        return None
