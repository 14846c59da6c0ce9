"""A decode step of MA-Recall. Attention is linear in V, so the keys' share and the table's are summed apart."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pretrain.hf.model.recall import paired, unpaired
from pretrain.hf.model.recall_kernel import Step, weighted_keys_and_rows
from pretrain.hf.model.recall_trial import is_trusted
from pretrain.model.mixers.attention import Attention
from pretrain.model.norm import RMSNorm
from pretrain.model.rope import Rotation

# A decode step works in chunks of about this many key elements, which fit in a CPU's cache.
CPU_BLOCK = 2**20
KERNEL_DEVICES = ("cuda",)
# An attribute that says whether a layer's last step did. On a GPU, only the kernel reads a whole table cheaply.
USED_KERNEL = "used_recall_kernel"


class TableRows(NamedTuple):
    """One table's part of a block's `Rows`; or some rows or a whole table, and each read's place among them."""

    rows: Tensor
    places: Tensor | None

    def at(self, tokens: slice) -> Tensor:
        return self.rows[:, tokens] if self.places is None else self.rows[self.places[:, tokens]]


def bare_table(attention: Any) -> Tensor | None:
    """A folded table that can be read where it lies, since no adapter or hook has a say in its lookup."""
    table = attention.m_proj
    is_plain = type(table) is nn.Embedding and not table._forward_hooks and not table._forward_pre_hooks
    if is_plain and isinstance(attention.m_norm, nn.Identity) and "forward" not in vars(table):
        weight = table.get_parameter("weight")
        return attention.split_heads(weight) if weight.is_cpu or vars(attention).get(USED_KERNEL) else None
    return None


def needs_no_values(attention: Attention, q: Tensor, memory: TableRows, mask: Any) -> bool:
    """Whether `attend_without_values` can take this step."""
    is_one_row = not attention.has_ngrams and attention.memory_gate == "none"
    weighted_sum = attention.memory_target == "value" and attention.m_mix.rule.linear and is_one_row
    is_readable = mask is None or (isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
    is_decoding = q.shape[1] == 1 and memory.places is not None
    return is_decoding and is_readable and weighted_sum and attention.value_source != "rotated_key"


def attend_without_values(
    attention: Attention, q: Tensor, keys: Tensor, memory: TableRows, rotation: Rotation, mask: Tensor | None
) -> Tensor:
    """O = A·K + A·Ē[ids]. `keys`, as `append_keys` returns them, and `rotation` cover the whole history."""
    (batch, kv_heads, _, head_dim), has_keys = keys.shape, attention.value_source == "key"
    step = _for_the_kernel(attention, q.view(batch, kv_heads, -1, head_dim), keys, memory, rotation, mask)
    if not torch.compiler.is_compiling():
        setattr(attention, USED_KERNEL, step is not None)
    if step:
        with torch.cuda.device_of(keys):
            of_keys, recalled = weighted_keys_and_rows(step)
    else:
        scores = _scores(attention, paired(q).view(batch, kv_heads, -1, head_dim), keys, rotation) * head_dim**-0.5
        weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
        of_keys, recalled = weights.to(keys.dtype) @ keys if has_keys else q, _weighted_rows(memory, weights)
    from_context = unpaired(of_keys).view(q.shape) if has_keys else torch.zeros_like(q)
    return attention.m_mix(from_context, recalled.reshape(q.shape)).to(q.dtype)


def _for_the_kernel(
    attention: Attention, queries: Tensor, keys: Tensor, memory: TableRows, rotation: Rotation, mask: Tensor | None
) -> Step | None:
    """None unless it may take this step. It has no backward pass, and its trial cannot be compiled."""
    if keys.device.type not in KERNEL_DEVICES or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    norm: Any = attention.k_norm
    if memory.places is None or type(norm) not in (nn.Identity, RMSNorm):
        return None
    weight, eps = (norm.weight, norm.eps) if type(norm) is RMSNorm else (None, 0.0)
    step = Step(queries, keys, *rotation, memory.rows, memory.places, mask, weight, eps)
    with torch.cuda.device_of(keys):
        return step if is_trusted(step) else None


def _weighted_rows(memory: TableRows, weights: Tensor) -> Tensor:
    """A·Ē[ids] for `weights` [batch, kv_heads, group, tokens], without a copy of the row for each position."""
    (rows, places), (_, kv_heads, _, tokens) = memory, weights.shape
    assert places is not None
    if rows.is_cpu:
        heads = torch.arange(kv_heads)[:, None, None]
        bags = (places[:, None, None, :tokens] * kv_heads + heads).expand_as(weights).flatten(0, 2)
        shares = weights.flatten(0, 2).to(rows.dtype)
        return nn.functional.embedding_bag(bags, rows.flatten(0, 1), mode="sum", per_sample_weights=shares)
    return _shared_rows(rows, places[:, :tokens], weights)


def _shared_rows(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For a GPU, whose `embedding_bag` walks each bag alone. Positions that hold the same token pool their weights."""
    batch, kv_heads, group, _ = weights.shape
    by_head = weights.transpose(0, 1)
    shares = weights.new_zeros(kv_heads, batch, group, len(rows))
    shares.scatter_add_(3, places[:, None].expand_as(by_head), by_head)
    return (shares.flatten(1, 2).to(rows.dtype) @ rows.transpose(0, 1)).unflatten(1, (batch, group)).transpose(0, 1)


def _scores(attention: Attention, queries: Tensor, keys: Tensor, rotation: Rotation) -> Tensor:
    """q·RoPE(k), in at least fp32. RoPE is one complex product, so it makes one pass over the keys."""
    queries = queries.to(rotation.cos.dtype)
    turns = torch.complex(*rotation).transpose(1, 2).expand(len(keys), -1, -1, -1)

    def part(rows: slice, heads: slice) -> Tensor:
        k = keys[rows, heads]
        if not isinstance(attention.k_norm, nn.Identity):
            k = paired(attention.k_norm(unpaired(k)))
        turned = torch.view_as_complex(k.to(queries.dtype).unflatten(-1, (-1, 2))) * turns[rows]
        return queries[rows, heads] @ torch.view_as_real(turned).flatten(-2).mT

    if not keys.is_cpu or keys.numel() <= CPU_BLOCK:
        return part(slice(None), slice(None))
    step = max(CPU_BLOCK // keys[0, 0].numel(), 1)
    head_slices = [slice(head, head + step) for head in range(0, keys.shape[1], step)]
    return torch.cat([torch.cat([part(slice(b, b + 1), h) for h in head_slices], dim=1) for b in range(len(keys))])
