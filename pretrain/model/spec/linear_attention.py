"""Gated DeltaNet (arXiv 2412.06464), in the form that Qwen3-Next has."""

import math
from dataclasses import dataclass, replace

from pretrain.model.spec.memory import MemoryMixer
from pretrain.model.spec.part import Cache, Computing, Form, Weight, norm
from pretrain.model.spec.roles import MATRIX, OptimizerGroup, Role, SumOver

CONVOLUTION_TAPS = 4
# The tokens that the kernels take at a time.
CHUNK = 64
# The nearest tap is first, so the convolution starts as the identity.
CONVOLUTION = Role(OptimizerGroup.VECTOR, initial_row=(1.0, *[0.0] * (CONVOLUTION_TAPS - 1)))
# The heads start spread over these, so that they forget in about a thousand tokens down to one.
DECAY_SCALES, DECAY_STEPS = (1.0, 16.0), (0.001, 0.1)


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSpec(MemoryMixer):
    """`num_heads` counts the heads of values, and `num_kv_heads` those of queries and keys."""

    norm_eps: float

    @property
    def weights(self) -> dict[str, Weight]:
        hidden, heads = self.hidden_size, self.num_heads
        widths = {"q": self._key_width, "k": self._key_width}
        if self.value_source == "projection":
            widths["v"] = self._value_width
        weights = {f"{name}_proj": Weight((width, hidden), MATRIX, Form.COLUMN) for name, width in widths.items()}
        weights["gate"] = Weight((self._value_width, hidden), MATRIX, Form.COLUMN)
        weights["beta_proj"] = weights["decay_proj"] = Weight((heads, hidden), MATRIX, Form.COLUMN)
        for name, width in widths.items():
            weights[f"{name}_conv"] = Weight((width, CONVOLUTION_TAPS), CONVOLUTION, Form.SPLIT)
        for name, (first, last) in (("decay_log_scale", DECAY_SCALES), ("decay_bias", DECAY_STEPS)):
            row = tuple(math.log(first) + math.log(last / first) * head / max(heads - 1, 1) for head in range(heads))
            weights[name] = Weight((heads,), replace(CONVOLUTION, initial_row=row), Form.SPLIT)
        weights["o_norm"] = norm(self.head_dim, self.norm_eps, SumOver.ALL)
        weights["o_proj"] = Weight((hidden, self._value_width), MATRIX, Form.ROW)
        return weights | (self.memory.weights if self.memory else {})

    @property
    def attends(self) -> bool:
        return False

    @property
    def keeps_state(self) -> bool:
        return True

    @property
    def state_flops(self) -> int:
        """The key and the query each read the state, and the key writes to it."""
        return 6 * self.num_heads * self.head_dim**2

    @property
    def reach(self) -> int:
        return max(super().reach, CONVOLUTION_TAPS - 1)

    @property
    def looks_back(self) -> bool:
        return True

    def activation_bytes(self, computing: Computing) -> float:
        """The projections, the recurrence's inputs and result, and the output. Eager code keeps each tap's input."""
        convolved = 2 * self._key_width + self._value_width * (self.value_source == "projection")
        values = convolved + 2 * self._key_width + 4 * self._value_width + CHUNK * self.num_heads
        total = values * computing.value_bytes
        if not computing.is_compiled:
            total += (CONVOLUTION_TAPS + 1) * convolved * computing.value_bytes
            total += 8 * (self._key_width + self._value_width) + 2 * self._value_width * computing.value_bytes
        return total / computing.tensor_ranks + self.ngram_bytes(computing._replace(is_fused=computing.is_compiled))

    def elementwise_values(self, is_backward: bool) -> int:
        """With the recurrence's, whose kernels write and read a state for each chunk."""
        states = 2 * self._value_width * self.head_dim // CHUNK
        return (8 * self._key_width + 14 * self._value_width + states) * (2 if is_backward else 1)

    def why_not_tensor_size(self, ranks: int) -> str | None:
        if self.num_kv_heads % ranks:
            return f"does not divide the linear layers' {self.num_kv_heads} key heads"
        return None

    def why_not_cache(self, cache: Cache) -> str | None:
        return "linear attention keeps a state in place of keys and values" if cache.is_an_engines else None

    @property
    def label(self) -> str:
        return "linear attention"

    @property
    def _key_width(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def _value_width(self) -> int:
        return self.num_heads * self.head_dim
