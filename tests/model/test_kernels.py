"""Every way to attend under a mask gives the same result, as one graph, in memory that is linear in the length."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from pretrain.model import kernels
from pretrain.model.block import Block
from pretrain.model.context import training_contexts
from pretrain.model.layers import Layers
from pretrain.model.spec.tables import MEMORY
from tests.support import flash
from tests.support.small import small_config

BOUNDARIES = torch.tensor([0, 5, 6, 12, 24], dtype=torch.int32)
IDS = torch.zeros(2, 12)


@pytest.fixture(params=["sdpa", "sdpa_in_blocks", "flash_attn", "flash_in_torch"])
def is_flash(request, monkeypatch):
    monkeypatch.setattr(kernels, "MASKED_QUERIES", 5 if request.param == "sdpa_in_blocks" else 12)
    monkeypatch.setattr(kernels, "flash_attn", flash.FLASH_ATTN if request.param == "flash_attn" else None)
    library = flash.kernels_in_torch()
    yield request.param.startswith("flash")
    library._destroy()


@pytest.mark.parametrize("window", [None, 1, 4, 7])
@pytest.mark.parametrize("boundaries", [None, BOUNDARIES], ids=["whole", "documents"])
def test_results_and_gradients(is_flash, boundaries, window):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 12, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    found = kernels.attend(*inputs, kernels.causal_mask(IDS, flash=is_flash, window=window, boundaries=boundaries))
    starts = torch.tensor([0, 12, 24]) if boundaries is None else boundaries
    wanted = flash.attended(*(x.flatten(0, 1) for x in inputs), starts, (window or 0) - 1, 0).view_as(found)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.square().sum(), inputs)] for x in (found, wanted)))


def test_a_block_with_documents_and_a_window_is_one_graph_however_many_documents_there_are(is_flash):
    arch = small_config("model.window=7").model.architecture
    torch._dynamo.reset()
    block, backend = Block(arch.blocks[0], Layers(), 0, folded=False), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block.forward, backend=backend, dynamic=False, fullgraph=True)
    hidden, rows = torch.randn(2, 12, arch.hidden_size, requires_grad=True), {MEMORY: torch.randn(2, 12, 2, 8)}
    for boundaries in (BOUNDARIES.clone(), BOUNDARIES[[0, 3, 4]]):
        torch._dynamo.maybe_mark_dynamic(boundaries, 0)
        [context] = training_contexts(arch.blocks[:1], hidden, flash=is_flash, boundaries=boundaries)
        results = [run((hidden,), rows, context).stream[0] for run in (compiled, block)]
        torch.testing.assert_close(*([x, *torch.autograd.grad(x.sum(), hidden)] for x in results))
    assert backend.frame_count == 1


@pytest.mark.parametrize("window", [None, 1500])
def test_sdpa_allocates_and_keeps_no_mask_that_is_quadratic_in_the_length(window):
    def peak_bytes(tokens):
        q = torch.randn(1, tokens, 1, 8, requires_grad=True)
        boundaries = torch.tensor([0, 100, tokens], dtype=torch.int32)
        with torch.profiler.profile(profile_memory=True) as profile:
            mask = kernels.causal_mask(q[..., 0, 0], window=window, boundaries=boundaries)
            kernels.attend(q, q, q, mask).sum().backward()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()

    assert 0 < peak_bytes(8192) < 4.5 * peak_bytes(2048)
