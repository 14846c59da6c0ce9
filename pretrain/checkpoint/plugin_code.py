"""Tries a run's plugin parts on small inputs, before it trains.

That finds parts whose result would depend on the layout. Their outputs also identify them, as in model_code.py, so
these inputs must never change.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pretrain.checkpoint.layer_trials import try_layer
from pretrain.common.provenance import CODE_SUFFIX
from pretrain.config.plugins import blaming
from pretrain.config.schema import RunConfig
from pretrain.model.mixes import Mix
from pretrain.model.spec.plugin_parts import PluginPart
from pretrain.model.spec.plugins import (
    OPTIMIZER,
    SCHEDULE,
    TABLE_INDEX,
    VALUE_RULE,
    OptimizerState,
    UpdateRule,
    loaded_part,
)

# Steps of a run of 1,000, of which 100 warm up.
SCHEDULE_STEPS = (1, 50, 100, 101, 250, 500, 750, 900, 990, 1000)


@torch.no_grad()
def plugin_code(config: RunConfig) -> dict[str, list[float]]:
    """Entries of the run's origin."""
    _try_layers(config)
    probes: dict[str, Callable[[Any, RunConfig], list[float]]]
    probes = {VALUE_RULE: _value_rule, TABLE_INDEX: _table_index, OPTIMIZER: _optimizer, SCHEDULE: _schedule}
    return {
        f"{kind} {name}{CODE_SUFFIX}": [round(value, 9) for value in probes[kind](loaded_part(kind, name), config)]
        for kind, name in config.plugin_parts.items()
        if kind in probes
    }


def _try_layers(config: RunConfig) -> None:
    """They are identified by the model's outputs."""
    blocks = config.model.architecture.blocks
    distinct = {part: block for block in blocks for part in block.parts.values()}
    for part, block in distinct.items():
        if isinstance(part, PluginPart) and part.plugin:
            with blaming(part.plugin.make):
                try_layer(part, block)


def _value_rule(rule: Mix, config: RunConfig) -> list[float]:
    arch = config.model.architecture
    context, memory, other = _values(3, 2, 3, 2, arch.head_dim)
    weight = None if rule.start is None else _values(arch.head_dim if rule.per_channel else 1) + rule.start

    def combine(context: Tensor, memory: Tensor) -> Tensor:
        given = context.clone(), memory.clone()
        values = _like(context, rule.combine(*given, weight))  # type: ignore[arg-type]
        if not (torch.equal(given[0], context) and torch.equal(given[1], memory)):
            raise ValueError("a value rule must not change its arguments in place")
        return values

    with blaming(rule.combine):
        whole = combine(context, memory)
        alone = combine(context[1:, 1:2, 1:], memory[1:, 1:2, 1:])
        _require_equal(alone, whole[1:, 1:2, 1:], "a value rule must treat each token and head separately")
        if rule.linear:
            mixed = combine(context.lerp(memory, 0.3), memory.lerp(other, 0.3))
            _require_equal(mixed, whole.lerp(combine(memory, other), 0.3), "it has linear=True, but is not linear")
    return whole[0, 0, :, :4].flatten().tolist()


def _table_index(row_of: Callable[[Tensor], Tensor], config: RunConfig) -> list[float]:
    arch, outputs = config.model.architecture, []
    with blaming(row_of):
        for order in arch.ngram_orders:
            ngrams = torch.arange(2 * 4 * order).view(2, 4, order) ** 3 * 7919 % arch.vocab_size
            ngrams[0, 0, 1:] = -1
            rows = _like(ngrams[..., 0], row_of(ngrams.clone()))
            if rows.is_floating_point():
                raise TypeError("a table index must return integers")
            if not torch.equal(row_of(ngrams[1:, 1:2].clone()), rows[1:, 1:2]):
                raise ValueError("a table index must treat each position separately")
            outputs += (rows.long() % arch.ngram_rows).flatten().tolist()
    return outputs


def _optimizer(rule: UpdateRule, _: RunConfig) -> list[float]:
    def updates_for(gradients: Tensor) -> Tensor:
        moments, updates = (torch.zeros_like(gradients[0]), torch.zeros_like(gradients[0])), []
        for step, gradient in enumerate(gradients, start=1):
            state = OptimizerState(*moments, step, (0.8, 0.9), 1e-8)
            updates.append(_like(gradient, rule.elementwise(gradient.clone(), state)).float().clone())
        return torch.stack(updates)

    gradients = _values(12, 24).float()
    gradients[-3, :12] *= 100  # a spike, which sets off any clipping
    with blaming(rule.elementwise):
        updates = updates_for(gradients)
        for piece in (slice(5, 9), slice(17, 20)):
            alone = updates_for(gradients[:, piece])
            _require_equal(alone, updates[:, piece], "an update must treat each element separately")
    update = updates[3]
    if rule.whole_matrices:
        with blaming(rule.whole_matrices):
            matrices = update.reshape(2, 3, 4)
            update = _like(matrices, rule.whole_matrices(matrices.clone()))
            alone = rule.whole_matrices(matrices[1:].clone())
            _require_equal(alone, update[1:], "whole_matrices must treat each matrix separately")
    # Small enough that another CPU's rounding, even in bf16, stays within what `provenance` tolerates.
    return (update.flatten() * 1e-3).tolist()


def _schedule(share_of_peak: Callable[[float, int, int], float], config: RunConfig) -> list[float]:
    warmup, total = config.optimizer.warmup_steps, config.total_steps
    of_run = [(step, warmup, total) for step in (1, warmup, warmup + 1, total) if 1 <= step <= total]
    with blaming(share_of_peak):
        shares = {call: float(share_of_peak(*call)) for call in [*of_run, *((s, 100, 1000) for s in SCHEDULE_STEPS)]}
        for call, share in shares.items():
            if not 0 <= share < math.inf:
                raise ValueError(f"it returns {share} for the arguments {call}")
    return [shares[step, 100, 1000] for step in SCHEDULE_STEPS]


def _values(*shape: int) -> Tensor:
    """Not from a random generator, whose numbers a later torch may change."""
    return (torch.arange(math.prod(shape), dtype=torch.float64).square() * 0.618 + 1).sin().view(shape)


def _like(expected: Tensor, result: Any) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != expected.shape:
        found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"it must return a tensor of the shape {list(expected.shape)} here, but returned {found}")
    if not result.isfinite().all():
        raise ValueError("it returned values that are not finite")
    return result


def _require_equal(first: Tensor, second: Tensor, rule: str) -> None:
    """The tolerance lets a part compute in bf16."""
    if not torch.allclose(first.double(), second.double(), rtol=1e-2, atol=1e-3):
        raise ValueError(rule)
