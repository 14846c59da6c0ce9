"""What the tables send and allocate in a step."""

import pytest

from tests.support.launches import Launches
from tests.support.small import write_random_corpus

# One rank reads about a tenth of this vocabulary in a step.
WIDE = ["model.vocab_size=2000", "model.num_layers=4", "data.seq_len=64", "train.global_batch_size=28", "train.steps=2"]
WATCHED = {
    f"{exchange}-{size}": (4, [*WIDE, f"parallel.table_exchange={exchange}", f"train.micro_batch_size={size}"])
    for exchange in ("rows", "whole")
    for size in (1, 7)
} | {"rows-twice_the_batch": (4, [*WIDE, "train.micro_batch_size=1", "train.global_batch_size=56"])}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    corpus = write_random_corpus(tmp_path_factory.mktemp("wide"), vocab_size=2000, shuffled=False)
    cases = {name: (ranks, {"set": settings, "watch": True}) for name, (ranks, settings) in WATCHED.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("exchange", ["rows", "whole"])
def test_collectives_do_not_grow_with_accumulation(results, exchange):
    seven_passes, one_pass = results(f"{exchange}-1"), results(f"{exchange}-7")
    assert seven_passes["calls"] == results("rows-twice_the_batch" if exchange == "rows" else "whole-7")["calls"]
    # With one pass, rows have none of the three later waves to come in.
    assert sum(seven_passes["calls"].values()) - sum(one_pass["calls"].values()) == 3 * (exchange == "rows")
    assert seven_passes["calls"]["rows"] > 0
    assert seven_passes["table_bytes"] == one_pass["table_bytes"]


def test_no_micro_batch_allocates_a_table_gradient(results):
    def table_sized(name, phase):
        return sum(
            n for (place, _, shape), n in results(name)["shapes"].items() if place == phase and shape == (2000, 16)
        )

    assert table_sized("whole-1", "rows") > 0
    assert table_sized("whole-1", "backbone") == table_sized("rows-1", "backbone") == table_sized("rows-1", "rows") == 0


def test_a_tenth_of_the_rows_costs_under_a_quarter_of_whole_tables(results):
    rows, whole = results("rows-7"), results("whole-7")
    assert 0.09 < rows["distinct_ids"] / 2000 < 0.125
    assert 0 < sum(rows["table_bytes"]) < 0.25 * sum(whole["table_bytes"])


def test_the_frequent_low_ids_do_not_load_one_rank(results):
    sent = results("rows-7")["table_bytes"]
    assert max(sent) < 1.25 * min(sent)
