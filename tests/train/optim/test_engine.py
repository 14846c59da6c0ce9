import pytest

from tests.support.launches import Launches


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {"dp2-offload": (2, {"set": []}), "small_buckets": (2, {"set": [], "watch": True, "reduce_bucket": 2000})}
    return Launches(cases, corpus, tmp_path_factory)


def test_backbone_gradients_travel_during_the_last_backward_pass(results):
    assert sum(count for name, count in results("small_buckets")["in_backward"].items() if "reduce" in name) > 5
    assert results("small_buckets")["losses"] == pytest.approx(results("dp2-offload")["losses"], rel=1e-6)
