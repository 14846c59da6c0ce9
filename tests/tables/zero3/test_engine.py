import pytest

from tests.support.adamw import deviations
from tests.support.launches import ON_DEVICE, TOUCHED, WHOLE, Launches, expected

SUB_GROUPS = {"offload": [], "touched": [TOUCHED], "on_device": [ON_DEVICE], "whole_tables": [WHOLE]}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: (2, {"set": settings, "sub_group": 2000}) for name, settings in SUB_GROUPS.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", SUB_GROUPS)
def test_weights_that_span_several_sub_groups(results, corpus, name):
    """At the paper's sizes, ZeRO-3 splits a rank's shards into several flat tensors."""
    assert max(deviations(results(name), expected(corpus, [])).values()) < 1e-5


def test_the_backbone_keeps_torchs_own_linear(results):
    assert results("touched")["has_torchs_linear"]
