"""The step's CUDA branch, on the pretend streams of tests/support/streams."""

import re

import pytest

from tests.support.launches import CP2, FULL, HYBRID, ON_DEVICE, SELECTIVE, SEQUENCE, TOUCHED, TP2, Launches, expected
from tests.support.small import EXPERTS, HYBRID_LAYERS, VARIANTS

ON_HOST, DENSE, BF16 = "parallel.table_weights=host", "parallel.table_update=dense", "train.precision=bf16"
# One step follows another, and one follows a validation. Each has several micro-batches.
THREE_STEPS = ["train.steps=3", "validation.every_steps=2", "validation.tokens=64"]
ONE_MICRO_BATCH = ["train.steps=2", "train.global_batch_size=2"]
RECOMPUTED = ["train.activation_checkpointing=true", "data.mask_documents=true"]
LAYOUTS = {
    "one_rank": (1, [TOUCHED]),
    "one_rank_every_table": (1, [ON_HOST, *VARIANTS["every_table"], *RECOMPUTED]),
    "dp2": (2, [TOUCHED]),
    "dp2_host_tables_muon_bf16": (2, [ON_HOST, "optimizer.name=muon", BF16]),
    "dp2_dense": (2, [DENSE]),
    "dp2_dense_on_device": (2, [DENSE, ON_DEVICE]),
    "tp2": (2, [TP2, TOUCHED, "model.num_kv_heads=1"]),
    "tp2_sequence": (2, [TP2, SEQUENCE, ON_HOST]),
    "tp2_sequence_dp2": (4, [TP2, SEQUENCE, TOUCHED]),
    "dp2_full_bf16": (2, [FULL, TOUCHED, BF16]),
    "cp2_full_selective": (2, [CP2, FULL, SELECTIVE, TOUCHED]),
    "ep2_dp2_full_linear": (4, ["parallel.expert=2", FULL, TOUCHED, *EXPERTS, *HYBRID_LAYERS]),
    "dp4_hybrid": (4, [HYBRID, TOUCHED]),
}
# Mistakes are planted in these. They have one micro-batch, which also takes a simpler route than several do.
ONE_RANK, DP2, SHARDS, TENSOR, TOKENS = "short", "short_dp2", "short_dense", "short_tp2", "short_sequence"
SHORT = {
    ONE_RANK: (1, [ON_HOST]),
    DP2: (2, [ON_HOST]),
    SHARDS: (2, [DENSE, ON_DEVICE]),
    TENSOR: (2, [TP2, ON_HOST, "train.steps=1"]),
    TOKENS: (2, [TP2, SEQUENCE, ON_HOST, "train.steps=1"]),
}
# Where each is planted, and a hazard that it must cause.
MISTAKES = {
    "rows_are_not_awaited": (ONE_RANK, "unordered device.*write by .* side stream.*read by .* main stream"),
    "rows_are_not_recorded": (ONE_RANK, "freed early: read by .* main stream"),
    "shards_are_not_awaited": (SHARDS, "unordered device.*write by .* main stream.*read by .* side stream"),
    "shards_are_read_during_their_update": (SHARDS, "unordered device.*write by tables's main stream"),
    "gradients_are_not_awaited": (ONE_RANK, "unordered device.*write by .* main stream.*read by .* side stream"),
    "gradients_are_not_recorded": (ONE_RANK, "freed early: read by .* side stream"),
    "summed_gradients_are_not_recorded": (SHARDS, "freed early: read by tables's main stream"),
    "norms_are_not_awaited": (ONE_RANK, "unordered pinned.*write by .* side stream.*read by tables .visit_rows"),
    "norms_are_not_recorded": (ONE_RANK, "freed early: read by .* main stream"),
    "the_norm_is_read_without_waiting": (ONE_RANK, "unordered pinned.*side stream.*read by tables .visit_rows"),
    "update_starts_before_the_norm_is_read": (ONE_RANK, "unordered pinned.*side stream.*read by tables .visit_rows"),
    "pinned_buffers_are_kept_for_reuse": (ONE_RANK, "unordered pinned.*read by .* main stream.*write by MainThread "),
    "saving_does_not_wait_for_the_table_thread": (ONE_RANK, "unordered pageable.*host_state"),
    "reduced_blocks_are_not_awaited": (DP2, "unordered device.*write by .* side stream.*read by .* main"),
    "the_reduced_ends_are_not_awaited": (DP2, "unordered device.*side stream .*_WholeStep.reduce.*read by .* main"),
    "gathered_blocks_are_not_awaited": (DP2, "unordered device.*side stream ._allgather.*read by .* main"),
    "blocks_are_gathered_during_the_update": (DP2, "unordered device.*_fused_adamw_.*read by .* side"),
    "the_embedding_is_not_awaited": (DP2, "unordered device.*NCCL stream ._allgather.*read by .* main"),
    "the_head_is_not_awaited": (DP2, "unordered device.*NCCL stream ._allgather.*read by .* main"),
    "megatrons_input_gradient_is_not_awaited": (TENSOR, "unordered device.*NCCL stream .allreduce"),
    "gathered_chunks_are_not_awaited": (TOKENS, "unordered device.*NCCL stream ._allgather.*gather_and_multiply"),
    "gathered_tokens_are_not_awaited": (TOKENS, "unordered device.*NCCL stream ._allgather"),
    "reduced_outputs_are_not_awaited": (TOKENS, "unordered device.*NCCL stream ._reduce_scatter"),
    "the_backward_pass_awaits_no_chunks": (TOKENS, "unordered device.*NCCL stream ._allgather.*_weight_gradient"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: (ranks, {"set": [*THREE_STEPS, *own]}) for name, (ranks, own) in LAYOUTS.items()}
    cases |= {name: (ranks, {"set": [*ONE_MICRO_BATCH, *own]}) for name, (ranks, own) in SHORT.items()}
    for name, (where, _) in MISTAKES.items():
        ranks, case = cases[where]
        cases[name] = ranks, case | {"stream_mistake": name}
    cases = {name: (ranks, case | {"pretend_gpu": True}) for name, (ranks, case) in cases.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", [*LAYOUTS, *SHORT])
def test_every_use_of_memory_is_ordered(results, name):
    assert results(name)["hazards"] == []


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_host_waits_for_the_device_once_a_step(results, name):
    """A further wait would also hide hazards. Experts on other ranks take one in each of the two layers."""
    waits = 1 + 2 * ("parallel.expert=2" in LAYOUTS[name][1])
    assert results(name)["host_waits"] == (waits, waits, waits)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_checker_sees_every_stream_and_thread(results, name):
    (ranks, settings), seen = LAYOUTS[name], set(results(name)["seen"])
    main, side, nccl = (f"MainThread's {stream} stream" for stream in ("main", "side", "NCCL"))
    wanted = {("mm", main, "device"), ("copy", main, "pinned"), ("linalg_vector_norm", side, "device")}
    if ranks > 1:
        wanted |= {("alltoall_base_", side, "device"), ("copy", side, "pinned")}
        wanted.add(
            ("allreduce_" if TP2 in settings and SEQUENCE not in settings else "_allgather_base_", nccl, "device")
        )
    if ON_DEVICE in settings:
        wanted.add(("_fused_adamw_", "tables's main stream", "device"))
    elif DENSE in settings:
        wanted |= {("index_copy_", "tables", "pinned"), ("copy", "tables's main stream", "device")}
    else:
        wanted |= {("copy", side, "pinned"), ("visit_rows", "tables", "pinned"), ("visit_rows", "tables", "pageable")}
    assert wanted <= seen


@pytest.mark.parametrize("name", ["dp2", "dp2_dense", "dp2_dense_on_device", "tp2_sequence_dp2", "dp4_hybrid"])
def test_the_cuda_branch_trains_like_plain_adamw(results, corpus, name):
    assert results(name)["losses"] == pytest.approx(expected(corpus, THREE_STEPS)["losses"], rel=1e-5)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_is_caught(results, name):
    hazards = results(name)["hazards"]
    assert any(re.match(MISTAKES[name][1], hazard) for hazard in hazards), hazards
