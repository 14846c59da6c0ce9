import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pretrain.model import delta_rule as module
from pretrain.model.delta_rule import Writes, delta_rule
from tests.support import reference
from tests.support.linear import random_writes


def one_at_a_time(writes, starts):
    q, k = (x.repeat_interleave(2, dim=2) for x in writes[:2])
    sequences = zip(q, k, writes.v, writes.decay.exp(), writes.beta, starts.cumsum(1), strict=True)
    return torch.stack([reference.delta_rule(*own) for own in sequences])


@pytest.mark.parametrize("tokens", [1, 63, 64, 150])
def test_chunks_give_the_recurrences_results_and_gradients(tokens):
    writes, starts = random_writes(tokens)
    writes = Writes(*(x.requires_grad_() for x in writes))
    found, wanted = delta_rule(writes, starts)[0], one_at_a_time(writes, starts)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(own.sin().sum(), writes) for own in (found, wanted)))


def test_it_goes_on_from_a_state():
    writes, starts = random_writes(150)
    first, state = delta_rule(Writes(*(x[:, :70] for x in writes)), starts[:, :70])
    second, _ = delta_rule(Writes(*(x[:, 70:] for x in writes)), starts[:, 70:], state)
    torch.testing.assert_close(torch.cat([first, second], dim=1), one_at_a_time(writes, starts))


def test_a_head_that_forgets_at_once_stays_finite():
    writes, starts = random_writes(100)
    writes = Writes(*(x.float().requires_grad_() for x in writes._replace(decay=writes.decay - 200)))
    assert all(x.isfinite().all() for x in torch.autograd.grad(delta_rule(writes, starts)[0].sum(), writes))


def test_work_and_memory_are_linear_in_the_length():
    def costs(tokens):
        writes, starts = random_writes(tokens)
        writes = Writes(*(x.requires_grad_() for x in writes))
        with FlopCounterMode(display=False) as counter:
            delta_rule(writes, starts)[0].sum().backward()
        with torch.profiler.profile(profile_memory=True) as profile:
            delta_rule(writes, starts)[0].sum().backward()
        return counter.get_total_flops(), sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert costs(2048) == pytest.approx([4 * cost for cost in costs(512)], rel=0.05)


def test_the_gpus_kernel_is_told_to_forget_where_a_document_starts(monkeypatch):
    def kernel(q, k, v, *, g, beta, initial_state, output_final_state):
        return one_at_a_time(Writes(q, k, v, g, beta), torch.zeros(v.shape[:2])), None

    writes, starts = random_writes(150)
    monkeypatch.setattr(module, "fla_kernel", lambda *_: kernel)
    torch.testing.assert_close(delta_rule(writes, starts)[0], one_at_a_time(writes, starts), rtol=0, atol=1e-14)
