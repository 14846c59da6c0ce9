"""How many collectives a step makes, and when."""

import pytest

from pretrain.config.layout import BLOCK_UNITS
from tests.support.launches import FULL, SELECTIVE, SEQUENCE, TOUCHED, TP2, Launches

# Every source of collectives at once: a replicated KV head, shared norms, and many micro-batches.
WATCHED = [TP2, TOUCHED, "model.num_kv_heads=1", "model.qk_norm=true", "train.steps=1", "train.global_batch_size=10"]
WATCHED += ["train.micro_batch_size=1"]
CASES = {
    "10_layers": ["model.num_layers=10"],
    "16_layers": ["model.num_layers=16"],
    "sequence": ["model.num_layers=10", SEQUENCE],
    "selective": ["model.num_layers=10", SEQUENCE, SELECTIVE],
    "full": ["model.num_layers=10", FULL],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: (4, {"set": [*WATCHED, *own], "watch": True, "save": False}) for name, own in CASES.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", ["10_layers", "16_layers", "sequence"])
def test_a_step_makes_at_most_32_outside_the_tensor_parallel_layers(results, name):
    assert 20 < results(name)["outside_layers"] <= 32


def test_their_number_does_not_grow_with_the_layers(results):
    assert results("16_layers")["outside_layers"] == results("10_layers")["outside_layers"]


def test_a_fully_sharded_block_is_gathered_in_every_pass_and_never_in_vain(results):
    layers, micro_batches = 10, 5
    added = results("full")["outside_layers"] - results("10_layers")["outside_layers"]
    assert added == layers * 3 * micro_batches - 2 * BLOCK_UNITS


def test_selective_recomputation_repeats_no_product_and_no_collective(results):
    for count in ("products", "calls"):
        assert results("selective")[count] == results("sequence")[count]


def test_gradients_travel_during_the_last_backward_pass(results):
    """On a CPU the backbone's go by all-to-alls too. Its embedding and head take one each."""
    table_groups = 4
    assert results("10_layers")["in_backward"]["alltoall_base_"] == BLOCK_UNITS + 2 + table_groups


def test_a_block_takes_four_products_and_the_backward_pass_twice_as_many(results):
    more_layers, micro_batches = 6, 5
    added = results("16_layers")["products"] - results("10_layers")["products"]
    assert added == more_layers * micro_batches * 4 * 3
