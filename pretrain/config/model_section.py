"""The `model` section of a config. Its docstrings go into the manual."""

import functools
import itertools
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pretrain.config.fields import Count, CountOrZero, Positive, Section, Text
from pretrain.model.spec.architecture import FULL, LAYER_KEYS, LINEAR, SLIDING, Architecture
from pretrain.model.spec.table_index import BUILT_IN_INDEX

MEMORY_OPTIONS = (
    *("value_source", "memory_target", "memory_norm", "memory_mix", "memory_layers"),
    *("memory_gate", "ngram_orders", "linear_memory"),
)
# The options of each part of the model, after the key that turns the part on.
PART_OPTIONS = {
    "ngram_orders": ("ngram_rows", "ngram_layers", "ngram_shared", "ngram_index"),
    "engram_layers": ("engram_orders", "engram_heads", "engram_head_dim", "engram_rows"),
    "mixer": ("mixer_layers",),
    "feed_forward": ("feed_forward_layers",),
    "num_experts": (
        *("experts_per_token", "expert_size", "shared_experts", "dense_layers"),
        *("router", "router_renormalise", "router_scale", "balance"),
    ),
}
TABLE_OPTIONS = (
    *("attention", "memory_norm_eps", *MEMORY_OPTIONS, *PART_OPTIONS["ngram_orders"]),
    *("engram_layers", *PART_OPTIONS["engram_layers"], "per_layer_size", "merge_tokens"),
)
LAYER_TYPE_OPTIONS = {
    SLIDING: ("window", "sliding_rope_theta"),
    LINEAR: ("linear_key_heads", "linear_value_heads", "linear_head_dim", "linear_memory"),
}
# Grouped products need each row to start at a multiple of 16 bytes.
EXPERT_ALIGNMENT = 8
LATENT_OPTIONS = ("latent_size", "latent_rope_size")
# For each kind of RoPE scaling, the keys that it needs and those that it may have.
ROPE_KEYS = {
    "default": (("rope_theta",), ()),
    "linear": (("factor",), ()),
    "yarn": (
        ("factor", "original_max_position_embeddings"),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "llama3": (("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"), ()),
}
# Row numbers travel between ranks as int32.
MAX_TABLE_ROWS = 2**31 - 1

Even = Annotated[Count, Field(multiple_of=2)]
LayerList = Annotated[list[CountOrZero], Field(min_length=1)]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]
Heads = Annotated[Count, Field(le=4096)]
Order = Annotated[Count, Field(ge=2, le=8)]
# The hash has 32 bits, so with more rows some would be chosen noticeably more often than others.
HashedRows = Annotated[Count, Field(le=2**28)]


class RopeScaling(Section):
    """transformers' `rope_parameters`."""

    rope_type: Literal["default", "linear", "yarn", "llama3"]
    rope_theta: Positive | None = None
    factor: Annotated[float, Field(ge=1)] | None = None
    original_max_position_embeddings: Count | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None
    truncate: bool | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None

    @model_validator(mode="after")
    def _keys_fit_the_type(self) -> Self:
        given, (required, optional) = self.model_dump(exclude_none=True), ROPE_KEYS[self.rope_type]
        if missing := [key for key in required if key not in given]:
            raise ValueError(f"rope_type {self.rope_type!r} needs {' and '.join(missing)}")
        if idle := [key for key in given if key not in ("rope_type", "rope_theta", *required, *optional)]:
            raise ValueError(f"{idle[0]} has no effect with rope_type {self.rope_type!r}")
        if self.rope_type == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class ModelConfig(Section):
    attention: Literal["standard", "memory", "latent"]
    """Ordinary attention, Memory Attention, or MLA."""
    hidden_size: Count
    num_layers: Annotated[Count, Field(le=1024)]
    """At most 1,024."""
    num_heads: Heads
    """At most 4,096."""
    num_kv_heads: Count | None = None
    """By default `num_heads`. Fewer give grouped-query attention."""
    head_dim: Even | None = None
    """Even. By default `hidden_size / num_heads`."""
    intermediate_size: Count
    vocab_size: Count
    """It may exceed the tokenizer's."""
    tie_embeddings: bool = False
    """The input embedding gives the logits too, and keeps its own learning rate."""
    qk_norm: bool = False
    """RMSNorm on each head's queries and keys."""
    gate: bool = False
    """Multiplies attention's output by `sigmoid(X·Wg)`."""
    layer_types: Annotated[list[LayerType], Field(min_length=1)] | None = None
    """Repeats over the layers. By default all are full, or with `window` sliding."""
    window: Annotated[Count, Field(ge=2)] | None = None
    """Of the sliding layers, counting the query's own token."""
    rope_theta: Positive = 10_000.0
    sliding_rope_theta: Positive | None = None
    """The sliding layers' own base, which `rope_scaling` leaves alone."""
    rope_scaling: RopeScaling | None = None
    """Stretches RoPE for a longer context."""
    norm_eps: Positive = 1e-6
    memory_norm_eps: Positive = 1e-5
    """Of the tables' norm."""
    value_source: Literal["key", "rotated_key", "projection", "none"] = "key"
    """What the value takes from the context: the key, the key after RoPE, `X·Wv`, or nothing."""
    memory_target: Literal["value", "query", "key", "output", "hidden"] = "value"
    """Where the memory is added. `key` affects only the scores, and `hidden` is the layer's input."""
    memory_norm: bool = True
    """False uses the rows without `Norm`."""
    memory_mix: Text = "add"
    """`add` is `x + M`, `lerp` is `(1−λ)·x + λ·M`, and `scale` is `x + λ·M`. Or a plugin's rule."""
    memory_layers: LayerList | None = None
    """The layers with a table, from 0. By default all. The others have standard attention."""
    memory_gate: Literal["none", "hidden", "key"] = "none"
    """Scales each head's memory by `2·sigmoid(s)`, with `s` learned from the layer's input or the key."""
    ngram_orders: list[Order] = []
    """From 2 to 8, such as `[2, 3]`."""
    ngram_rows: HashedRows = 2**20
    """For each order, at most 2²⁸."""
    ngram_layers: LayerList | None = None
    """By default every layer with a table."""
    ngram_shared: bool = False
    """Those layers all read one table, so a step moves fewer rows."""
    ngram_index: Text = BUILT_IN_INDEX
    """Or a plugin's function."""
    merge_tokens: bool = False
    """N-grams and Engram hash tokens that differ only in case or accents alike."""
    engram_layers: LayerList | None = None
    """The layers with Engram before their attention."""
    engram_orders: Annotated[list[Order], Field(min_length=1)] = [2, 3]
    engram_heads: Annotated[Count, Field(le=64)] = 8
    """For each order."""
    engram_head_dim: Even = 64
    engram_rows: HashedRows = 2**20
    """For each head."""
    per_layer_size: Even | None = None
    """The width of per-layer embeddings, which it turns on."""
    latent_size: Count = 512
    """MLA's latent."""
    latent_rope_size: Even = 64
    """MLA's rotary key."""
    linear_key_heads: Heads | None = None
    """Of the linear layers' queries and keys. By default `num_kv_heads`."""
    linear_value_heads: Heads | None = None
    """A multiple of those. By default `num_heads`."""
    linear_head_dim: Annotated[Even, Field(le=256)] | None = None
    """By default `head_dim`."""
    linear_memory: bool = True
    """False gives tables only to the attention layers."""
    num_experts: Annotated[Count, Field(ge=2, le=1023)] | None = None
    """Experts in place of the MLP. At most 1,023, which is what torch's grouped product takes on a GPU."""
    experts_per_token: Count | None = None
    expert_size: Annotated[Count, Field(multiple_of=EXPERT_ALIGNMENT)] | None = None
    """Each one's `intermediate_size`. A multiple of 8."""
    shared_experts: CountOrZero = 0
    """Further ones, which every token takes."""
    dense_layers: CountOrZero = 0
    """So many layers at the start keep the MLP."""
    router: Literal["softmax", "sigmoid"] = "softmax"
    router_renormalise: bool = True
    """Divides the chosen experts' scores by their sum."""
    router_scale: Positive = 1.0
    """Then multiplies them."""
    balance: Literal["loss", "bias"] = "loss"
    """What evens out the experts' loads."""
    residual: Literal["sum", "attnres"] = "sum"
    attnres_block_size: Count = 1
    """Sublayers in each AttnRes block. A layer has two."""
    mixer: Text | None = None
    """A plugin's mixer, in place of attention."""
    mixer_layers: LayerList | None = None
    """By default all."""
    feed_forward: Text | None = None
    """A plugin's feed-forward, in place of the MLP."""
    feed_forward_layers: LayerList | None = None
    """By default all."""

    @model_validator(mode="after")
    def _experts_make_sense(self) -> Self:
        if not self.num_experts:
            return self
        if not (self.experts_per_token and self.expert_size):
            raise ValueError("num_experts needs experts_per_token and expert_size")
        if self.experts_per_token > self.num_experts:
            raise ValueError(f"experts_per_token must be at most num_experts, {self.num_experts}")
        if self.experts_per_token == 1 and self.router_renormalise:
            raise ValueError(
                "with experts_per_token 1, renormalising makes every score 1, so the router would learn nothing. Set "
                "router_renormalise to false"
            )
        if self.dense_layers >= self.num_layers:
            raise ValueError(f"dense_layers {self.dense_layers} leaves none of the {self.num_layers} layers to experts")
        if self.hidden_size % EXPERT_ALIGNMENT:
            raise ValueError(f"experts need a hidden_size that is a multiple of {EXPERT_ALIGNMENT}")
        return self

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.head_dim is None and self.hidden_size % (2 * self.num_heads):
            raise ValueError(
                f"hidden_size {self.hidden_size} divided by num_heads {self.num_heads} must give an even head "
                "dimension, unless you set head_dim"
            )
        if self.num_kv_heads and self.num_heads % self.num_kv_heads:
            fitting = ", ".join(str(n) for n in range(1, self.num_heads + 1) if self.num_heads % n == 0)
            raise ValueError(
                f"num_kv_heads {self.num_kv_heads} must divide num_heads {self.num_heads}. Choose one of {fitting}"
            )
        return self

    @model_validator(mode="after")
    def _variant_makes_sense(self) -> Self:
        if (changed := self._changed(MEMORY_OPTIONS)) and self.attention != "memory":
            raise ValueError(f"{changed[0]} needs attention 'memory', because {self.attention} attention has no tables")
        if self.value_source == "none" and self.memory_target != "value":
            raise ValueError("value_source 'none' needs memory_target 'value', because attention would have no values")
        if self.memory_target == "hidden" and self.memory_mix != "add":
            raise ValueError("memory_target 'hidden' works only with memory_mix 'add'")
        if self.memory_target == "hidden" and self.num_heads * self.architecture.head_dim != self.hidden_size:
            raise ValueError("memory_target 'hidden' needs num_heads times head_dim to equal hidden_size")
        if self.memory_gate != "none" and self.memory_target != "value":
            raise ValueError("memory_gate works only with memory_target 'value'")
        for key in LAYER_KEYS:
            layers = getattr(self, key) or [0]
            if max(layers) >= self.num_layers or len(set(layers)) < len(layers):
                raise ValueError(f"{key} must list distinct layers from 0 to {self.num_layers - 1}, but is {layers}")
        if self.attnres_block_size != 1 and self.residual != "attnres":
            raise ValueError("attnres_block_size needs residual 'attnres'")
        return self

    @model_validator(mode="after")
    def _parts_make_sense(self) -> Self:
        for switch, options in PART_OPTIONS.items():
            if (changed := self._changed(options)) and not getattr(self, switch):
                raise ValueError(f"{changed[0]} has no effect without {switch}")
        if self.merge_tokens and not (self.ngram_orders or self.engram_layers):
            raise ValueError("merge_tokens has no effect without ngram_orders or engram_layers")
        for key in ("ngram_orders", "engram_orders"):
            if len(set(orders := getattr(self, key))) < len(orders):
                raise ValueError(f"{key} must list each order once, but is {orders}")
        arch = self.architecture
        if replaced := sorted(set(self.memory_layers or ()) - set(arch.table_layers)):
            is_linear = replaced[0] in arch.state_layers
            cause = "but linear_memory is false" if is_linear else "whose attention the plugin's mixer replaces"
            raise ValueError(f"memory_layers has layer {replaced[0]}, {cause}")
        if without_table := sorted(set(self.ngram_layers or ()) - set(arch.table_layers)):
            raise ValueError(f"ngram_layers has layer {without_table[0]}, which is not among memory_layers")
        if (self.engram_layers or self.per_layer_size) and self.residual != "sum":
            raise ValueError("engram_layers and per_layer_size work only with residual 'sum'")
        if self.window and self.window <= arch.reach:
            raise ValueError(f"window must be above {arch.reach}, which is how far back n-grams or convolutions read")
        for tables in arch.table_sets:
            if tables.index.num_rows > MAX_TABLE_ROWS:
                raise ValueError(f"{tables.kind} would have {tables.index.num_rows:,} rows, above {MAX_TABLE_ROWS:,}")
        return self

    @model_validator(mode="after")
    def _latent_makes_sense(self) -> Self:
        if self.attention != "latent" and (changed := self._changed(LATENT_OPTIONS)):
            raise ValueError(f"{changed[0]} needs attention 'latent'")
        if self.attention == "latent" and (changed := self._changed(("qk_norm", "gate", "rope_scaling"))):
            raise ValueError(f"{changed[0]} does not work with attention 'latent'")
        if self.attention == "latent" and self.num_kv_heads not in (None, 1):
            raise ValueError("attention 'latent' has one latent for all heads, so set num_kv_heads to null")
        return self

    @model_validator(mode="after")
    def _layer_types_make_sense(self) -> Self:
        arch = self.architecture
        if len(self.layer_types or ()) > self.num_layers:
            raise ValueError(f"layer_types has more entries than the {self.num_layers} layers")
        kinds = set(arch.layer_types or [arch.layer_type(0)])
        if SLIDING in kinds and not self.window:
            raise ValueError(f"{SLIDING} needs window")
        for kind, options in LAYER_TYPE_OPTIONS.items():
            if kind not in kinds and (changed := self._changed(options)):
                raise ValueError(f"{changed[0]} has no effect without {kind} in layer_types")
        is_scaled = (block.mixer.rope.scales and not block.mixer.keeps_state for block in arch.blocks)
        if self.rope_scaling and not any(is_scaled):
            raise ValueError("rope_scaling has no effect, since it passes over linear layers and sliding_rope_theta")
        for mixer in (arch.blocks[layer].mixer for layer in arch.state_layers):
            if mixer.num_heads % mixer.num_kv_heads:
                raise ValueError(
                    f"linear_key_heads {mixer.num_kv_heads} must divide linear_value_heads {mixer.num_heads}"
                )
        return self

    @model_validator(mode="after")
    def _linear_memory_makes_sense(self) -> Self:
        arch = self.architecture
        if self.attention == "memory" and not arch.table_layers and arch.state_layers:
            raise ValueError("attention 'memory' needs a layer with a table, but linear_memory is false")
        if not set(arch.state_layers) & set(arch.table_layers):
            return self
        unsupported = {
            "memory_target": self.memory_target != "value",
            "memory_gate": self.memory_gate == "hidden",
            "value_source": self.value_source == "rotated_key",
        }
        for key in filter(unsupported.get, unsupported):
            raise ValueError(f"{key} {getattr(self, key)!r} does not work in linear layers. Set linear_memory to false")
        if sum(tables.shared for tables in arch.table_sets) > 1:
            raise ValueError("ngram_shared needs values of one shape. Choose ngram_layers of one type")
        return self

    def _changed(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if getattr(self, key) != ModelConfig.model_fields[key].default]

    @functools.cached_property
    def architecture(self) -> Architecture:
        kv_heads = 1 if self.attention == "latent" else self.num_kv_heads or self.num_heads
        resolved: dict[str, Any] = {"num_kv_heads": kv_heads, "head_dim": self.head_dim or 0}
        if self.attention != "memory":  # it is unused there, and a Llama's config has no key for it
            resolved["memory_norm_eps"] = ModelConfig.model_fields["memory_norm_eps"].default
        resolved["rope_theta"] = (self.rope_scaling and self.rope_scaling.rope_theta) or self.rope_theta
        # One spelling for each model, so that equal ones compare equal.
        kinds = list(itertools.islice(itertools.cycle(self.layer_types or ()), self.num_layers))
        resolved["layer_types"] = None if set(kinds) <= {SLIDING if self.window else FULL} else kinds
        return Architecture(**self.model_dump(exclude={"rope_scaling"}) | resolved)

    @property
    def scaled_rope(self) -> dict[str, Any] | None:
        """As transformers' `rope_parameters`. It is no part of `Architecture`, since transformers computes it."""
        if self.rope_scaling is None or self.rope_scaling.rope_type == "default":
            return None
        return {"rope_theta": self.rope_theta} | self.rope_scaling.model_dump(exclude_none=True)
