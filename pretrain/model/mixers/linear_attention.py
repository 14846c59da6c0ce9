"""Gated DeltaNet. With memory, its values are K + Norm(E[token]), where K is convolved but not yet normalised."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from pretrain.model.context import Context, Recurrence, Rows
from pretrain.model.delta_rule import Writes
from pretrain.model.layers import Layers
from pretrain.model.mixers.memory_reader import MemoryReader, across_query_groups
from pretrain.model.part import Place
from pretrain.model.spec.linear_attention import CONVOLUTION_TAPS, LinearAttentionSpec
from pretrain.model.spec.part import Form
from pretrain.model.weights import OneWeight

LENGTH_EPS = 1e-6


class LinearAttention(MemoryReader):
    o_norm: nn.Module
    o_proj: nn.Module
    decay_log_scale: OneWeight
    decay_bias: OneWeight

    def __init__(self, spec: LinearAttentionSpec, layers: Layers, place: Place) -> None:
        super().__init__(spec, layers)
        weights = spec.without_tables().weights
        for name, weight in weights.items():
            self.add_module(name, layers.build(weight))
        if spec.memory:
            self._add_memory(spec.memory, spec.weights, place.folded)
        self.inputs = [name for name, weight in weights.items() if weight.form is Form.COLUMN]
        self.convolved = [name.removesuffix("_conv") for name in weights if name.endswith("_conv")]
        layers.fuse(self.input_projections())

    def forward(self, x: Tensor, rows: Rows, context: Context) -> Tensor:
        assert context.recurrence is not None
        outputs = self.layers.project(x, self.input_projections())
        writes, gate = self.prepare(outputs, rows, context.recurrence)
        return self.o_proj(self.finish(context.recurrence.scan(writes), gate))

    def prepare(self, outputs: Iterable[Tensor], rows: Rows, recurrence: Recurrence) -> tuple[Writes, Tensor]:
        """Also returns the output's gate."""
        # Through `iter`, since the compiler would ask a lazy output for its length.
        projected = dict(zip(self.inputs, list(iter(outputs)), strict=True))
        q, k, *own_values = self.convolve([projected[f"{name}_proj"] for name in self.convolved], recurrence)
        wide = torch.promote_types(k.dtype, torch.float32)
        beta = projected["beta_proj"].to(wide).sigmoid()
        steps = nn.functional.softplus(projected["decay_proj"].to(wide) + self.decay_bias.weight)
        decay = -self.decay_log_scale.weight.to(wide).exp() * steps

        keys = across_query_groups(self.observe_keys(k), beta.shape[-1])
        v = own_values[0] if own_values else keys if self.value_source == "key" else torch.zeros_like(keys)
        memory = self.memory(rows)
        if self.memory_gate == "key":
            memory = self.m_gate(memory, keys)
        v = self.add_memory(memory, "value", v).to(k.dtype)
        return Writes(unit_length(q), unit_length(k), v, decay, beta), projected["gate"]

    def convolve(self, inputs: list[Tensor], recurrence: Recurrence) -> list[Tensor]:
        """Depthwise and causal, and then SiLU."""
        x = torch.cat(inputs, dim=-1)
        first_tap, *taps = torch.cat([getattr(self, f"{name}_conv").weight for name in self.convolved]).T.contiguous()
        mixed = first_tap * x
        for tap, values in zip(taps, recurrence.earlier(x, CONVOLUTION_TAPS - 1), strict=True):
            mixed = mixed.addcmul(tap, values)
        parts = nn.functional.silu(mixed).to(x.dtype).split([own.shape[-1] for own in inputs], dim=-1)
        return [self.split_heads(part) for part in parts]

    def finish(self, mixed: Tensor, gate: Tensor) -> Tensor:
        return self.o_norm(mixed).flatten(-2) * nn.functional.silu(gate)

    def compile_pieces(self, compile: Callable) -> None:
        self.prepare, self.finish = compile(self.prepare), compile(self.finish)  # type: ignore[method-assign]


def unit_length(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt()).to(x.dtype)
