"""The gated delta rule. For each head, S ← exp(decay)·S, then S ← S + β·k·(v − Sᵀk)ᵀ, and the result is Sᵀq / √d."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.model.spec.linear_attention import CHUNK

# It leaves 4e-18 of the state.
FORGETTING_DECAY = -40.0


class Writes(NamedTuple):
    """What the tokens bring. There may be more heads of values than of queries and keys."""

    # [batch, tokens, heads, head_dim]
    q: Tensor
    k: Tensor
    v: Tensor
    # [batch, tokens, heads of values], in at least fp32. A token with both at 0 changes nothing.
    decay: Tensor
    beta: Tensor


@functools.cache
def _installed_kernel() -> Callable[..., tuple[Tensor, Tensor]] | None:
    # By name, since transformers would take an import statement for a requirement.
    if importlib.util.find_spec("fla") is None:
        return None
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


def fla_kernel(device: torch.device, dtype: torch.dtype) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """flash-linear-attention's, where it can be used. In fp32 it would round to TF32."""
    return _installed_kernel() if device.type == "cuda" and dtype in (torch.bfloat16, torch.float16) else None


@torch.compiler.disable(reason="the loop over chunks would be unrolled")
def delta_rule(writes: Writes, starts: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the result and the last state. It is emptied before each token where `starts` [batch or 1, tokens] is."""
    q, k, v, decay, beta = writes
    if kernel := fla_kernel(v.device, v.dtype):
        # Its own way to keep documents apart reads their boundaries on the host.
        decay = decay.masked_fill(starts[..., None], FORGETTING_DECAY)
        return kernel(q, k, v, g=decay, beta=beta.to(v.dtype), initial_state=state, output_final_state=True)
    if state is None:
        state = decay.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
    # It is computed again in the backward pass, as the kernel is, so that both keep as little.
    mixed, state = checkpoint(_in_chunks, *writes, starts, state, use_reentrant=False, preserve_rng_state=False)
    return mixed.to(v.dtype), state


def _in_chunks(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, starts: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's writes are found together, from a triangular system. Only the state passes to the next chunk."""
    tokens, size, group = v.shape[1], min(CHUNK, v.shape[1]), v.shape[2] // k.shape[2]

    def chunked(x: Tensor) -> Tensor:
        """From [batch, tokens, heads, width] to [chunks, batch, heads, size, width]."""
        padded = nn.functional.pad(x.to(state.dtype), (0, 0, 0, 0, 0, -tokens % size))
        return padded.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()

    with torch.autocast(v.device.type, enabled=False):
        q, k = (chunked(x).repeat_interleave(group, dim=2) for x in (q, k))
        v, beta, total = chunked(v), chunked(beta[..., None]), chunked(decay[..., None]).cumsum(3)
        document = chunked(starts[..., None, None]).cumsum(3)
        # What is left at each token of each earlier token's write, and of the state that the chunk began with.
        is_visible = (document == document.mT).tril()
        left = (total - total.mT).where(is_visible, 0).exp() * is_visible
        left_of_state = total.exp() * (document == 0)

        overlaps, targets = (beta * k) @ k.mT * left, beta * torch.cat([v, k * left_of_state], dim=-1)
        solved = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
        values, readers = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
        states, written = [], []
        chunks = zip(values, readers, k.mT * left[..., -1:, :], left_of_state[..., -1:, :], strict=True)
        for own_values, own_readers, writers, kept in chunks:
            states.append(state)
            written.append(own_values - own_readers @ state)
            state = kept * state + writers @ written[-1]
        mixed = (q * left_of_state) @ torch.stack(states) + (q @ k.mT * left) @ torch.stack(written)
    return mixed.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens] * k.shape[-1] ** -0.5, state
