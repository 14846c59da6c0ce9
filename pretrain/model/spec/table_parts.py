"""The parts that only read a table, and add the result to the residual stream."""

from dataclasses import dataclass

from pretrain.model.spec.part import Computing, Form, Part, Weight, norm
from pretrain.model.spec.roles import STREAM_MATRIX, SumOver, vector
from pretrain.model.spec.tables import TableSet

ENGRAM_TAPS = 4


@dataclass(frozen=True)
class TablePart(Part):
    """Every tensor rank holds its small projections whole."""

    hidden_size: int
    norm_eps: float
    table: TableSet

    @property
    def tables(self) -> tuple[TableSet, ...]:
        return (self.table,)

    def why_not_tensor_size(self, ranks: int) -> str | None:
        return None

    def without_tables(self) -> None:
        return None


@dataclass(frozen=True)
class EngramSpec(TablePart):
    @property
    def weights(self) -> dict[str, Weight]:
        projection = Weight((self.hidden_size, self._joined_rows), STREAM_MATRIX, Form.LINEAR)
        norms = dict.fromkeys(("query_norm", "key_norm", "conv_norm"), norm(self.hidden_size, self.norm_eps))
        # Flat, nearest tap first, because it trains as the norms' vectors do.
        convolution = Weight((ENGRAM_TAPS * self.hidden_size,), vector(0.0, SumOver.NONE))
        return {"key_proj": projection, "value_proj": projection, **norms, "conv": convolution}

    @property
    def distances(self) -> list[int]:
        """Of the convolution's taps, which are as far apart as the longest n-gram."""
        return [tap * max(self.table.index.read_orders) for tap in range(1, ENGRAM_TAPS)]

    @property
    def reach(self) -> int:
        return max(self.distances)

    @property
    def looks_back(self) -> bool:
        return True

    def activation_bytes(self, computing: Computing) -> float:
        size = computing.value_bytes
        return self._joined_rows * size + computing.stream * (7 * size if computing.is_fused else 10 * size + 3 * 8)

    def why_not_grafted(self, trained: Part | None) -> str | None:
        return None if trained is None else super().why_not_grafted(trained)

    @property
    def _joined_rows(self) -> int:
        return len(self.table.index.read_orders) * self.table.width


@dataclass(frozen=True)
class PerLayerSpec(TablePart):
    @property
    def weights(self) -> dict[str, Weight]:
        hidden, size = self.hidden_size, self.table.width
        inward = Weight((size, hidden), STREAM_MATRIX, Form.LINEAR)
        return {
            "input_proj": inward,
            "input_norm": norm(size, self.norm_eps),
            "input_gate": inward,
            "output_proj": Weight((hidden, size), STREAM_MATRIX, Form.LINEAR),
            "output_norm": norm(hidden, self.norm_eps),
        }

    @property
    def reads_embedding(self) -> bool:
        return True

    def activation_bytes(self, computing: Computing) -> float:
        eager_norm = 0 if computing.is_fused else 8 * computing.stream
        return (2 * computing.stream + 5 * self.table.width) * computing.value_bytes + eager_norm

    def why_not_grafted(self, trained: Part | None) -> str | None:
        if trained is None:
            return "per-layer embeddings change the model even with rows of zero"
        return super().why_not_grafted(trained)
