"""A backend for torch.compile that allocates and launches about what Inductor would, and computes nothing.

Inductor's own passes choose what the backward pass keeps. Of the rest, a value is taken to reach memory only if it
leaves the graph or a library's kernel reads it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table

from pretrain.bench.traffic import COMPILED_COLLECTIVES
from pretrain.trace.operators import FLOPS


def fusing_backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return aot_autograd(
        fw_compiler=_fused,
        decompositions=select_decomp_table(),
        partition_fn=functools.partial(min_cut_rematerialization_partition, compiler="inductor"),
        keep_inference_input_mutations=True,
    )(module, inputs)


def _kernel(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, *_read: Tensor) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype).zero_()


def _kernel_in_place(written: Tensor, *_read: Tensor) -> Tensor:
    return written.zero_()


def _fused(module: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
    stored, graph = _stored(module.graph), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    # For each value, the stored ones that it is computed from. They must live until it is stored itself.
    sources: dict[fx.Node, dict[fx.Node, None]] = {}
    for node in module.graph.nodes:
        read = {source: None for operand in node.all_input_nodes for source in sources[operand]}
        if node.target is torch.ops.aten.copy_.default:
            copies[node] = graph.call_function(_kernel_in_place, (copies[node.args[0]], *read))
        elif node in stored and _is_fused(node):
            value = node.meta["val"]
            copies[node] = graph.call_function(
                _kernel, (_known(value.shape), _known(value.stride()), value.dtype, *read)
            )
        elif node in stored:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        sources[node] = {copies[node]: None} if node in copies else read
    return make_boxed_func(fx.GraphModule(module, graph).forward)


def _known(sizes: Sequence[Any]) -> tuple[int, ...]:
    """The number of documents is symbolic. Its first value stands for all."""
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)


def _stored(graph: fx.Graph) -> set[fx.Node]:
    stored: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op != "call_function" or _is_library_call(node):
            stored.add(node)
        if node in stored and not _is_fused(node):
            stored.update(node.all_input_nodes)
    return stored


def _is_library_call(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_library_call(node.all_input_nodes[0])
    is_collective = getattr(node.target, "namespace", None) == COMPILED_COLLECTIVES
    return is_collective or getattr(node.target, "_opname", None) in FLOPS


def _is_fused(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    if source.op != "call_function" or getattr(source.target, "is_view", False) or _is_library_call(source):
        return False
    return isinstance(node.meta.get("val"), Tensor)
