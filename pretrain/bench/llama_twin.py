"""Which models a benchmark can compare with a Llama."""

from pretrain.common.errors import UserError
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.attention import AttentionSpec
from pretrain.model.spec.mlp import MLPSpec


def require_llama_twin(arch: Architecture) -> None:
    """The benchmarks swap the model's attention, so nothing else may differ in kind."""
    if arch.layer_types or not all(isinstance(part, AttentionSpec | MLPSpec) and not part.reach for part in arch.parts):
        raise UserError(
            "This benchmark compares plain MA and Standard with a Llama, so its config can have no n-grams, Engram, "
            "per-layer embeddings, latent attention, layer types, experts or plugin layers. To time such a model's "
            "training, use `pretrain tune`."
        )
