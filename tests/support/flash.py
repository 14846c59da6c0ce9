"""FlashAttention's two calling conventions, computed with a dense mask so that they run on a CPU."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch


def attended(q, k, v, boundaries, left, right):
    """Of [tokens, heads, head_dim]. As in FlashAttention, a window counts the keys on each side, and -1 is all."""
    places = torch.arange(len(q))
    document, back = torch.bucketize(places, boundaries.long(), right=True), places[:, None] - places
    visible = (document[:, None] == document) & ((back <= left) | (left < 0)) & ((-back <= right) | (right < 0))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v).contiguous()


def gradients(gradient, q, k, v, *mask):
    return [x.contiguous() for x in torch.func.vjp(lambda *inputs: attended(*inputs, *mask), q, k, v)[1](gradient)]


@torch.library.custom_op("tests::flash_backward", mutates_args=())
def _backward(
    gradient: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, starts: torch.Tensor, window: list[int]
) -> list[torch.Tensor]:
    return _with_autograd(gradients, gradient, q, k, v, starts, *window)


_backward.register_fake(lambda _, q, k, v, *mask: [x.new_empty(x.shape) for x in (q, k, v)])


def _with_autograd(function, *arguments):
    """Inside an operator it is switched off for the thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


class _VarlenFunction(torch.autograd.Function):
    """flash-attn passes the boundaries of both queries and keys to such a function."""

    @staticmethod
    def forward(ctx, q, k, v, query_boundaries, key_boundaries, window):
        ctx.save_for_backward(q, k, v, key_boundaries)
        ctx.window = window
        return attended(q, k, v, query_boundaries, *window)

    @staticmethod
    def backward(ctx, gradient):
        return *_backward(gradient, *ctx.saved_tensors, list(ctx.window)), None, None, None


def _varlen(q, k, v, query_boundaries, key_boundaries, _queries, _keys, *, causal, window_size, deterministic):
    window = (window_size[0], 0 if causal else window_size[1])
    return _VarlenFunction.apply(q, k, v, query_boundaries, key_boundaries, window)


def _whole(q, k, v, **options):
    boundaries = torch.arange(len(q) + 1) * q.shape[1]
    flat = (x.flatten(0, 1) for x in (q, k, v))
    return _varlen(*flat, boundaries, boundaries.clone(), None, None, **options).view(q.shape)


FLASH_ATTN = SimpleNamespace(flash_attn_func=_whole, flash_attn_varlen_func=_varlen)


def kernels_in_torch():
    """CPU kernels under torch's own `varlen_attn`, for as long as the result is kept."""

    def window(causal, window_size_left=-1, window_size_right=-1, **_):
        return window_size_left, 0 if causal else window_size_right

    def forward(q, k, v, boundaries, _keys, _longest, _longest_keys, _dropout, causal, _debug, **options):
        log_sum_exp, unused = torch.zeros(q.shape[1], len(q)), torch.empty(0)
        return attended(q, k, v, boundaries, *window(causal, **options)), log_sum_exp, unused, unused, unused

    def backward(gradient, q, k, v, _out, _log_sum_exp, boundaries, *others, **options):
        return tuple(_with_autograd(gradients, gradient, q, k, v, boundaries, *window(others[4], **options)))

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library
