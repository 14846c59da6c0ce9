"""A plugin's mixer and feed-forward give the same result in every data-parallel layout."""

import pytest
import torch

from tests.support.adamw import deviations
from tests.support.launches import Launches, expected
from tests.support.layer_plugins import AWKWARD, EXAMPLES
from tests.support.parity import MUON, assert_close

MASKED = "data.mask_documents=true"
ADAMW, WITH_MUON = [*EXAMPLES, MASKED], [*EXAMPLES, *MUON]
CASES = {
    "adamw on 1": (1, {"set": ADAMW}),
    "adamw on 3": (3, {"set": [*ADAMW, "train.micro_batch_size=1", "train.activation_checkpointing=true"]}),
    "adamw, compiled": (1, {"set": [*ADAMW, "train.compile=true"], "launch": "compiled"}),
    "muon on 1": (1, {"set": WITH_MUON}),
    "muon on 3": (3, {"set": WITH_MUON}),
    "stopped on 3": (3, {"set": [*WITH_MUON, "train.stop_at_step=2"]}),
    "without the auxiliary loss": (1, {"set": ADAMW, "mistake": "auxiliary_losses_are_dropped"}),
    "awkward on 1": (1, {"set": [*AWKWARD, MASKED]}),
    "awkward on 3": (3, {"set": [*AWKWARD, MASKED, "train.micro_batch_size=1"]}),
    "awkward, one step": (1, {"set": [*AWKWARD, MASKED, "train.stop_at_step=1"]}),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    return Launches(CASES, corpus, tmp_path_factory)


@pytest.mark.parametrize(
    "name", ["adamw on 1", "adamw on 3", pytest.param("adamw, compiled", marks=pytest.mark.thorough)]
)
def test_the_examples_under_adamw(results, corpus, name):
    assert_close(deviations(results(name), expected(corpus, ADAMW)), muon=False)
    assert results(name)["graph_breaks"] == 0


@pytest.mark.parametrize("name", ["muon on 1", "muon on 3"])
def test_muon_takes_each_matrix_of_a_stack_alone(results, corpus, name):
    assert_close(deviations(results(name), expected(corpus, WITH_MUON)))


def test_the_comparison_sees_the_auxiliary_loss(results, corpus):
    assert deviations(results("without the auxiliary loss"), expected(corpus, ADAMW))["weights"] > 1e-2


def test_a_stack_resumes_in_another_layout(results, corpus, tmp_path_factory):
    case = {"set": WITH_MUON, "resume_after": 2, "resume_from": results("stopped on 3")["folder"]}
    resumed, wanted = Launches({"dp2": (2, case)}, corpus, tmp_path_factory)("dp2"), expected(corpus, WITH_MUON)
    assert_close(deviations(resumed, wanted | {key: wanted[key][2:] for key in ("losses", "norms")}))


def test_buffers_and_weights_that_some_ranks_do_not_use(results):
    alone, shared, early = (results(f"awkward{name}") for name in (" on 1", " on 3", ", one step"))
    assert shared["losses"] == pytest.approx(alone["losses"], rel=1e-5)
    torch.testing.assert_close(shared["state"], alone["state"], rtol=1e-4, atol=1e-5)
    part = "model.layers.0.mlp.part"
    assert shared["state"][f"exp_avg/{part}.rare.weight"].any()
    assert not shared["state"][f"exp_avg/{part}.unused.weight"].any()
    direction = shared["state"][f"weights/{part}.direction"]
    assert direction.any()
    assert torch.equal(direction, early["state"][f"weights/{part}.direction"])
    assert torch.equal(shared["state"][f"weights/{part}.fixed"], torch.eye(32))
