"""The flat keys that define a model, and the one place that resolves them into blocks."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from pretrain.model.mixes import MIXES, Mix
from pretrain.model.spec.attention import AttentionSpec
from pretrain.model.spec.block import BlockSpec, NamedParts, ResidualSpec
from pretrain.model.spec.experts import ExpertsSpec
from pretrain.model.spec.latent_attention import LatentAttentionSpec
from pretrain.model.spec.linear_attention import LinearAttentionSpec
from pretrain.model.spec.memory import Memory
from pretrain.model.spec.mlp import MLPSpec
from pretrain.model.spec.part import Cache, Mixer, Part, Rope
from pretrain.model.spec.plugin_parts import PluginMixer, PluginPart, Shape
from pretrain.model.spec.plugins import FEED_FORWARD, LOADED, MIXER, TABLE_INDEX, VALUE_RULE
from pretrain.model.spec.table_index import BUILT_IN_INDEX, NgramIndex, PluginIndex, TableIndex, TokenIndex
from pretrain.model.spec.table_parts import EngramSpec, PerLayerSpec
from pretrain.model.spec.tables import ENGRAM, MEMORY, NGRAMS, PER_LAYER, TableSet

# The keys that choose layers. The order of these lists, and of n-grams' orders, means nothing.
LAYER_KEYS = ("memory_layers", "ngram_layers", "engram_layers", "mixer_layers", "feed_forward_layers")
UNORDERED_KEYS = (*LAYER_KEYS, "ngram_orders", "engram_orders")
# SDPA takes a document mask or a window only as a matrix, which is built for this many queries at a time.
MASKED_QUERIES = 512
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Architecture:
    attention: str
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    intermediate_size: int
    vocab_size: int
    qk_norm: bool = False
    gate: bool = False
    window: int | None = None
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    memory_norm_eps: float = 1e-5
    value_source: str = "key"
    memory_target: str = "value"
    memory_norm: bool = True
    memory_mix: str = "add"
    memory_layers: tuple[int, ...] | None = None
    residual: str = "sum"
    attnres_block_size: int = 1
    # 0 stands for hidden_size / num_heads.
    head_dim: int = 0
    tie_embeddings: bool = False
    memory_gate: str = "none"
    ngram_orders: tuple[int, ...] = ()
    ngram_rows: int = 2**20
    ngram_layers: tuple[int, ...] | None = None
    ngram_shared: bool = False
    engram_layers: tuple[int, ...] | None = None
    engram_orders: tuple[int, ...] = (2, 3)
    engram_heads: int = 8
    engram_head_dim: int = 64
    engram_rows: int = 2**20
    per_layer_size: int | None = None
    latent_size: int = 512
    latent_rope_size: int = 64
    ngram_index: str = BUILT_IN_INDEX
    mixer: str | None = None
    mixer_layers: tuple[int, ...] | None = None
    feed_forward: str | None = None
    feed_forward_layers: tuple[int, ...] | None = None
    layer_types: tuple[str, ...] | None = None
    sliding_rope_theta: float | None = None
    linear_key_heads: int | None = None
    linear_value_heads: int | None = None
    linear_head_dim: int | None = None
    linear_memory: bool = True
    num_experts: int | None = None
    experts_per_token: int | None = None
    expert_size: int | None = None
    shared_experts: int = 0
    dense_layers: int = 0
    router: str = "softmax"
    router_renormalise: bool = True
    router_scale: float = 1.0
    balance: str = "loss"
    merge_tokens: bool = False

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, list):  # as configs spell them
                object.__setattr__(self, name, tuple(sorted(value) if name in UNORDERED_KEYS else value))
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // self.num_heads)

    def layer_type(self, layer: int) -> str:
        pattern = self.layer_types or (SLIDING if self.window else FULL,)
        return pattern[layer % len(pattern)]

    @property
    def plugin_parts(self) -> dict[str, str]:
        """By kind, the names of the parts that are not built in."""
        chosen = {
            VALUE_RULE: None if self.memory_mix in MIXES else self.memory_mix,
            TABLE_INDEX: None if self.ngram_index == BUILT_IN_INDEX else self.ngram_index,
            MIXER: self.mixer,
            FEED_FORWARD: self.feed_forward,
        }
        return {kind: name for kind, name in chosen.items() if name}

    @property
    def loaded_parts(self) -> tuple[Any, ...]:
        """A cache of anything that follows from the architecture needs these in its key, since they can be replaced."""
        return MIXES.get(self.memory_mix), *map(LOADED.by_name.get, self.plugin_parts.items())

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return _resolved(self, self.loaded_parts)[0]

    @property
    def table_sets(self) -> tuple[TableSet, ...]:
        return _resolved(self, self.loaded_parts)[1]

    @property
    def parts(self) -> list[Part]:
        return [part for block in self.blocks for part in block.parts.values()]

    @property
    def has_tables(self) -> bool:
        return bool(self.table_sets)

    @property
    def table_layers(self) -> tuple[int, ...]:
        """The layers with Memory Attention."""
        return tuple(sorted(layer for tables in self.table_sets if tables.kind == MEMORY for layer in tables.layers))

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer, block in enumerate(self.blocks) if block.feed_forward.experts)

    @property
    def state_layers(self) -> tuple[int, ...]:
        """Those with linear attention."""
        return tuple(layer for layer, block in enumerate(self.blocks) if block.mixer.keeps_state)

    @property
    def windows(self) -> dict[int | None, int]:
        """For each window that attention has, or None for all tokens, the first layer with it."""
        firsts: dict[int | None, int] = {}
        for layer, block in enumerate(self.blocks):
            if not block.mixer.keeps_state:
                firsts.setdefault(block.mixer.window, layer)
        return firsts

    def tables_of(self, layer: int) -> dict[str, TableSet]:
        """By their kind."""
        return {tables.kind: tables for tables in self.table_sets if layer in tables.layers}

    @property
    def longest_ngram(self) -> int:
        return max((max(tables.index.read_orders) for tables in self.table_sets), default=1)

    @property
    def reach(self) -> int:
        """How many tokens back anything but attention reads."""
        return max(part.reach for part in self.parts)

    @property
    def score_size(self) -> int:
        """The widest head in an attention kernel."""
        return max(
            (block.mixer.score_size for block in self.blocks if not block.mixer.keeps_state), default=self.head_dim
        )

    @property
    def is_llama(self) -> bool:
        # LlamaConfig refuses a hidden size that the heads do not divide, even with a head_dim of its own.
        is_uniform = len(set(self.blocks)) == 1 and self.hidden_size % self.num_heads == 0
        return is_uniform and self.blocks[0].is_llamas

    def why_not_tensor_size(self, ranks: int) -> str | None:
        return next(filter(None, (part.why_not_tensor_size(ranks) for part in self.parts)), None)

    def why_not_context_size(self, ranks: int, tensor_ranks: int) -> str | None:
        return next(filter(None, (part.why_not_context_size(ranks, tensor_ranks) for part in self.parts)), None)

    def why_not_cache(self, cache: Cache) -> str | None:
        reason = next(filter(None, (part.why_not_cache(cache) for part in self.parts)), None)
        if reason is None and cache is Cache.RECALL and not any(block.mixer.recalls for block in self.blocks):
            return (
                "this model has tables only in linear layers"
                if self.table_layers
                else "this model has no Memory Attention"
            )
        return reason


@functools.lru_cache(maxsize=256)
def _resolved(arch: Architecture, _: tuple[Any, ...]) -> tuple[tuple[BlockSpec, ...], tuple[TableSet, ...]]:
    block_size = arch.attnres_block_size if arch.residual == "attnres" else None
    residual = ResidualSpec(arch.hidden_size, arch.norm_eps, block_size)
    blocks = tuple(
        BlockSpec(residual, _mixer(arch, layer), _feed_forward(arch, layer), _before(arch, layer), _after(arch))
        for layer in range(arch.num_layers)
    )
    # Equal tables form a set, whose rows a step works out once. The mixers' come first.
    in_mixers = [(layer, tables) for layer, block in enumerate(blocks) for tables in block.mixer.tables]
    before = [(layer, own) for layer, block in enumerate(blocks) for _, part in block.before for own in part.tables]
    readers: dict[TableSet, set[int]] = {}
    for layer, tables in (*in_mixers, *before, *((n, own) for n, block in enumerate(blocks) for own in block.tables)):
        readers.setdefault(tables, set()).add(layer)
    return blocks, tuple(replace(tables, layers=tuple(sorted(layers))) for tables, layers in readers.items())


def _is_chosen(layer: int, layers: tuple[int, ...] | None) -> bool:
    return layers is None or layer in layers


def _mixer(arch: Architecture, layer: int) -> Mixer:
    kind = arch.layer_type(layer)
    shared: dict[str, Any] = {
        "hidden_size": arch.hidden_size,
        "num_heads": arch.num_heads,
        "num_kv_heads": arch.num_kv_heads,
        "head_dim": arch.head_dim,
        "window": arch.window if kind == SLIDING else None,
    }
    rope = Rope(arch.head_dim, arch.rope_theta)
    if kind == SLIDING and arch.sliding_rope_theta:
        rope = Rope(arch.head_dim, arch.sliding_rope_theta, scales=False)
    if arch.mixer and _is_chosen(layer, arch.mixer_layers):
        return PluginMixer(**shared, rope=rope, **_plugin_fields(arch, MIXER, arch.mixer))
    if kind == LINEAR:
        return _linear_attention(arch, layer, rope)
    if arch.attention == "latent":
        rope = rope._replace(size=arch.latent_rope_size)
        return LatentAttentionSpec(**shared, rope=rope, latent_size=arch.latent_size, norm_eps=arch.norm_eps)
    standard = AttentionSpec(**shared, rope=rope, qk_norm_eps=arch.norm_eps if arch.qk_norm else None, gate=arch.gate)
    if arch.attention == "memory" and _is_chosen(layer, arch.memory_layers):
        return replace(
            standard, value_source=arch.value_source, memory=_memory(arch, layer, arch.num_kv_heads, arch.head_dim)
        )
    return standard


def _linear_attention(arch: Architecture, layer: int, unused_rope: Rope) -> Mixer:
    heads, head_dim = arch.linear_value_heads or arch.num_heads, arch.linear_head_dim or arch.head_dim
    plain = LinearAttentionSpec(
        hidden_size=arch.hidden_size,
        num_heads=heads,
        num_kv_heads=arch.linear_key_heads or arch.num_kv_heads,
        head_dim=head_dim,
        rope=unused_rope,
        norm_eps=arch.norm_eps,
    )
    if arch.attention == "memory" and arch.linear_memory and _is_chosen(layer, arch.memory_layers):
        return replace(plain, value_source=arch.value_source, memory=_memory(arch, layer, heads, head_dim))
    return plain


def _memory(arch: Architecture, layer: int, heads: int, head_dim: int) -> Memory:
    tokens = TableSet(
        MEMORY, TokenIndex(arch.vocab_size), heads, head_dim, split_by_head=arch.memory_target != "hidden"
    )
    ngrams = None
    if arch.ngram_orders and _is_chosen(layer, arch.ngram_layers):
        ngrams = replace(tokens, kind=NGRAMS, index=_ngram_index(arch), shared=arch.ngram_shared, starts_at_zero=True)
        ngrams = replace(ngrams, merges_tokens=arch.merge_tokens)
    mix: Mix | None = MIXES.get(arch.memory_mix) or LOADED.by_name.get((VALUE_RULE, arch.memory_mix))
    mix_size, mix_start = 0, 0.0
    if mix and mix.start is not None:
        mix_size, mix_start = head_dim if mix.per_channel else 1, float(mix.start)
    norm_eps = arch.memory_norm_eps if arch.memory_norm else None
    return Memory(tokens, ngrams, arch.memory_target, norm_eps, arch.memory_gate, arch.memory_mix, mix_size, mix_start)


def _ngram_index(arch: Architecture) -> TableIndex:
    if arch.ngram_index == BUILT_IN_INDEX:
        return NgramIndex(arch.ngram_orders, arch.ngram_rows)
    return PluginIndex(arch.ngram_orders, arch.ngram_rows, LOADED.by_name.get((TABLE_INDEX, arch.ngram_index)))


def _feed_forward(arch: Architecture, layer: int) -> Part:
    if arch.feed_forward and _is_chosen(layer, arch.feed_forward_layers):
        return PluginPart(**_plugin_fields(arch, FEED_FORWARD, arch.feed_forward))
    if not arch.num_experts or layer < arch.dense_layers:
        return MLPSpec(arch.hidden_size, arch.intermediate_size)
    if not (arch.experts_per_token and arch.expert_size):
        raise ValueError("num_experts needs experts_per_token and expert_size")
    return ExpertsSpec(
        hidden_size=arch.hidden_size,
        num_experts=arch.num_experts,
        per_token=arch.experts_per_token,
        expert_size=arch.expert_size,
        shared=MLPSpec(arch.hidden_size, arch.shared_experts * arch.expert_size) if arch.shared_experts else None,
        router=arch.router,
        renormalises=arch.router_renormalise,
        scale=arch.router_scale,
        balance=arch.balance,
    )


def _plugin_fields(arch: Architecture, kind: str, name: str) -> dict[str, Any]:
    shape = Shape(arch.hidden_size, arch.intermediate_size, arch.num_heads, arch.num_kv_heads, arch.head_dim)
    return {"name": name, "shape": shape, "plugin": LOADED.by_name.get((kind, name))}


def _before(arch: Architecture, layer: int) -> NamedParts:
    if layer not in (arch.engram_layers or ()):
        return ()
    # Each layer has hashes of its own, so each of these tables is a set.
    orders = tuple(order for order in arch.engram_orders for _ in range(arch.engram_heads))
    index = NgramIndex(orders, arch.engram_rows, first_seed=(layer + 1) * len(orders))
    table = TableSet(ENGRAM, index, 1, arch.engram_head_dim, merges_tokens=arch.merge_tokens)
    return (("engram", EngramSpec(arch.hidden_size, arch.norm_eps, table)),)


def _after(arch: Architecture) -> NamedParts:
    if not arch.per_layer_size:
        return ()
    table = TableSet(PER_LAYER, TokenIndex(arch.vocab_size), 1, arch.per_layer_size)
    return (("per_layer", PerLayerSpec(arch.hidden_size, arch.norm_eps, table)),)
