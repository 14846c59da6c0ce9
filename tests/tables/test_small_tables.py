"""The shortcuts of small tables: one group, padded requests, and their norms taken together."""

import pytest

from tests.support.adamw import deviations
from tests.support.launches import TOUCHED, TP2, Launches, expected
from tests.support.small import NGRAMS

CASES = {
    "dp2": (2, [TOUCHED, "model.num_layers=3"]),
    "some_tables_have_no_norm": (2, [TOUCHED, "model.num_layers=3", *NGRAMS, "model.ngram_layers=[1]"]),
    "tp2_dp2": (4, [TOUCHED, TP2]),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: (ranks, {"set": settings, "small_tables": True}) for name, (ranks, settings) in CASES.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", CASES)
def test_they_give_plain_adamws_result(results, corpus, name):
    assert max(deviations(results(name), expected(corpus, CASES[name][1])).values()) < 1e-5
