"""Which models a benchmark can compare with a Llama."""

from pretrain.errors import UserError
from pretrain.model.architecture import Architecture
from pretrain.model.table_sets import MEMORY


def require_llama_twin(arch: Architecture) -> None:
    """The benchmarks swap the model's attention, so nothing else may differ in kind."""
    if arch.attention == "latent" or any(tables.kind != MEMORY for tables in arch.table_sets):
        raise UserError(
            "This benchmark compares plain MA and Standard with a Llama, so its config can have no n-grams, Engram, "
            "per-layer embeddings or latent attention. To time such a model's training, use `pretrain tune`."
        )
