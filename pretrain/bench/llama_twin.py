"""The models that a benchmark compares a config's with."""

from pretrain.common.errors import UserError
from pretrain.config.load import with_changes
from pretrain.config.model_section import TABLE_OPTIONS, ModelConfig
from pretrain.config.schema import RunConfig
from pretrain.model.spec.architecture import Architecture
from pretrain.model.spec.attention import AttentionSpec
from pretrain.model.spec.mlp import MLPSpec


def has_llama_twin(arch: Architecture) -> bool:
    """The benchmarks swap the model's attention, so nothing else may differ in kind."""
    return not arch.layer_types and all(
        isinstance(part, AttentionSpec | MLPSpec) and not part.reach for part in arch.parts
    )


def require_llama_twin(arch: Architecture) -> None:
    if not has_llama_twin(arch):
        raise UserError(
            "A Llama cannot be compared with latent attention, layer types, experts or plugin layers, nor in training "
            "with n-grams, Engram or per-layer embeddings. `pretrain bench train --lines ma,standard` leaves it out."
        )


def with_tables(config: RunConfig) -> RunConfig:
    if config.model.attention == "latent" and not config.model.architecture.has_tables:
        raise UserError("This compares a model with and without tables, and latent attention has none.")
    return config if config.model.architecture.has_tables else with_changes(config, {"model.attention": "memory"})


def without_tables(config: RunConfig) -> RunConfig:
    defaults = {f"model.{key}": ModelConfig.model_fields[key].default for key in TABLE_OPTIONS}
    attention = "standard" if config.model.attention == "memory" else config.model.attention
    return with_changes(
        config, defaults | {"model.attention": attention, "train.graft": False, "train.freeze_backbone": False}
    )
