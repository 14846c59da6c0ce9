"""MA-Offload's CUDA branch, on the pretend streams of tests/support/streams."""

import functools
import re

import pytest

from pretrain.hf.model import host_tables
from tests.support.models import generated, load, relative_error
from tests.support.small import VARIANTS
from tests.support.streams.mistakes import pinned_buffers_are_kept_for_reuse, without, without_record, without_wait
from tests.support.streams.order import Event
from tests.support.streams.pretend import GPU, pretend_gpu

LAYERS, TOKENS = "model.num_layers=4", {"max_new_tokens": 3, "min_new_tokens": 3}
MAIN, COPYING = "MainThread's main stream", "host-tables's side stream"
# Each case's overrides, and its options for the export and for loading it.
CASES = {
    "host": ([], {}, {"tables": "host"}),
    "mapped_recall": ([], {}, {"tables": "mapped", "recall": True, "decode_prefetch": (1, 2)}),
    "quantized": ([], {"table_bits": 4}, {"tables": "host"}),
    "every_table": ([*VARIANTS["every_table"], "model.ngram_shared=true"], {}, {"tables": "host"}),
}
# Each with a hazard that it must cause.
MISTAKES = {
    "rows_are_not_awaited": (without_wait("Arrivals.rows"), f"unordered device.*write by {COPYING}.*read by {MAIN}"),
    "rows_are_not_recorded": (without_record("Arrivals.rows"), f"freed early: read by {MAIN}"),
    "event_is_not_recorded": (without(Event, "record", "HostTables._bring"), f"unordered device.*write by {COPYING}"),
    "staging_is_reused": (pinned_buffers_are_kept_for_reuse, f"unordered pinned.*read by {COPYING}.*write by host-t"),
}


@pytest.fixture
def checked(monkeypatch):
    # No pretend stream may stay in the cache.
    monkeypatch.setattr(host_tables, "_copy_stream", functools.cache(host_tables._copy_stream.__wrapped__))

    def generate(model, mistake=lambda patch: None):
        with pretend_gpu() as memory, pytest.MonkeyPatch.context() as patch:
            mistake(patch)
            return memory, generated(model.to(GPU), **TOKENS)[1].cpu()

    return generate


@pytest.mark.parametrize("name", CASES)
def test_every_use_of_memory_is_ordered(exports, checked, name):
    overrides, export_options, options = CASES[name]
    model = load(exports(LAYERS, *overrides, **export_options), **options)
    on_cpu = generated(model, **TOKENS)[1]
    memory, logits = checked(model)
    assert memory.hazards == set()
    shipping = {("index_select", "host-tables", "pinned"), ("copy", COPYING, "pinned"), ("copy", COPYING, "device")}
    assert shipping | {("mm", MAIN, "device")} <= memory.seen
    assert relative_error(logits, on_cpu) < 1e-5


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_is_caught(exports, checked, name):
    mistake, wanted = MISTAKES[name]
    memory, _ = checked(load(exports(LAYERS), tables="host"), mistake)
    assert any(re.match(wanted, hazard) for hazard in memory.hazards), memory.hazards
