"""A mixture of experts, whose products are grouped."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pretrain.model.context import Context, Rows
from pretrain.model.dispatch import Dispatch
from pretrain.model.feed_forward.mlp import MLP
from pretrain.model.layers import Layers
from pretrain.model.part import PartModule, Place, Routing
from pretrain.model.spec.experts import ExpertsSpec
from pretrain.model.weights import declare

# Keeps a token whose scores are all zero from dividing by zero.
SMALLEST_SUM = 1e-20


class MixtureOfExperts(PartModule):
    def __init__(self, spec: ExpertsSpec, layers: Layers, place: Place) -> None:
        super().__init__()
        self.layers, self.num_experts = layers, spec.num_experts
        self.router, self.experts = Router(spec), Experts(spec, layers)
        self.shared = MLP(spec.shared, layers, place) if spec.shared else None

    def forward(self, x: Tensor, rows: Rows, context: Context) -> tuple[Tensor, Routing]:
        tokens = self.layers.begin_terms(x)
        routing, shares = self.router(tokens)
        dispatch = self.layers.dispatch(routing.chosen.flatten(0, 1), self.num_experts)
        term = self.experts(tokens.flatten(0, 1), shares.flatten(0, 1), dispatch, context)
        output = self.layers.sum_terms(term.view(tokens.shape).to(x.dtype))
        return output if self.shared is None else output + self.shared(x, rows, context), routing

    def compile_pieces(self, compile: Callable) -> None:
        self.router.forward = compile(self.router.forward)  # type: ignore[method-assign]
        self.experts.swiglu = compile(self.experts.swiglu)  # type: ignore[method-assign]
        if self.shared:
            self.shared.compile_pieces(compile)


class Router(nn.Module):
    choice_bias: Tensor

    def __init__(self, spec: ExpertsSpec) -> None:
        super().__init__()
        self.is_sigmoid, self.has_bias = spec.router == "sigmoid", spec.balance == "bias"
        self.per_token, self.renormalises, self.scale = spec.per_token, spec.renormalises, spec.scale
        matrix, buffer = spec.weights["router"], spec.weights[spec.balance_buffer]
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(matrix.shape), std=0.02))
        self.register_buffer(spec.balance_buffer, torch.empty(buffer.shape))
        declare(declare(self, matrix.role), buffer.role, spec.balance_buffer)

    def forward(self, x: Tensor) -> tuple[Routing, Tensor]:
        """Also returns what each chosen expert's result is multiplied by."""
        logits = nn.functional.linear(x, self.weight).to(torch.promote_types(x.dtype, torch.float32))
        scores = logits.sigmoid() if self.is_sigmoid else logits.softmax(-1)
        chosen = (scores + self.choice_bias if self.has_bias else scores).detach().topk(self.per_token).indices
        shares = scores.gather(-1, chosen)
        if self.renormalises:
            shares = shares / (shares.sum(-1, keepdim=True) + SMALLEST_SUM)
        return Routing(logits, chosen), shares * self.scale


class Experts(nn.Module):
    """Those that this rank holds."""

    gate_up_proj: Tensor
    down_proj: Tensor

    def __init__(self, spec: ExpertsSpec, layers: Layers) -> None:
        super().__init__()
        self.hidden_size, self.expert_size = spec.hidden_size, spec.expert_size
        for name in ("gate_up_proj", "down_proj"):
            weight = spec.weights[name]
            self.register_parameter(name, nn.Parameter(nn.init.normal_(torch.empty(weight.shape), std=0.02)))
            layers.split(declare(self, weight.role, name), name)

    def forward(self, x: Tensor, shares: Tensor, dispatch: Dispatch, context: Context) -> Tensor:
        # Training holds each stack as one tall matrix, which shards evenly.
        gate_up = self.gate_up_proj.view(-1, 2 * self.expert_size, self.hidden_size)
        down = self.down_proj.view(-1, self.hidden_size, self.expert_size)
        if torch.is_autocast_enabled(x.device.type):  # which passes over grouped products
            gate_up, down = (stack.to(torch.get_autocast_dtype(x.device.type)) for stack in (gate_up, down))
        (rows, row_shares), ends = dispatch.send(x.to(down.dtype), shares), dispatch.ends
        inner = grouped_product(rows, gate_up, ends)
        if not torch.compiler.is_compiling():  # how many rows reach a rank changes with every batch
            torch._dynamo.maybe_mark_dynamic(inner, 0)
            torch._dynamo.maybe_mark_dynamic(row_shares, 0)
        return dispatch.collect(grouped_product(context.cheaply(lambda: self.swiglu(inner, row_shares)), down, ends))

    def swiglu(self, inner: Tensor, shares: Tensor) -> Tensor:
        """The shares are applied here, so that the backward pass need not keep each expert's wider output."""
        gate, up = inner.chunk(2, dim=-1)
        return (nn.functional.silu(gate) * up * shares).to(inner.dtype)


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """`linear` of each expert's rows with its own matrix."""
    # torch's kernel has no float64, and its compiler takes only bf16.
    has_kernel = rows.dtype == torch.bfloat16 or (rows.dtype != torch.float64 and not torch.compiler.is_compiling())
    if has_kernel and len(rows):
        return nn.functional.grouped_mm(rows, matrices.mT, offs=ends)
    spans = itertools.pairwise([0, *ends.tolist()])
    return torch.cat([rows[start:end] @ matrix.T for (start, end), matrix in zip(spans, matrices, strict=True)])
