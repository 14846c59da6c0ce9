"""Training on one GPU."""

import pytest

from tests.support.adamw import deviations, plain_run
from tests.support.gpu import BF16, MUON, NEEDS_GPU
from tests.support.launches import TOUCHED, Launches
from tests.support.parity import EVERY, LATENT
from tests.support.small import EXPERTS, HYBRID_LAYERS

pytestmark = NEEDS_GPU
CASES = {
    "fp32": [],
    "fp32-on_device": ["parallel.offload_tables=false"],
    "fp32-whole_tables": ["parallel.table_exchange=whole"],
    "fp32-touched": [TOUCHED, "model.num_layers=5"],
    "fp32-every_table-host": ["parallel.table_weights=host", "data.mask_documents=true", *EVERY],
    "fp32-latent": LATENT,
    "fp32-touched-slow_main_stream": [TOUCHED],
    "fp32-touched-slow_side_stream": [TOUCHED],
    "fp32-on_device-slow_main_stream": ["parallel.offload_tables=false"],
    "fp32-on_device-slow_side_stream": ["parallel.offload_tables=false"],
    "fp32-muon": [TOUCHED, *MUON],
    "fp32-linear-experts": [*HYBRID_LAYERS, *EXPERTS],
    "bf16-experts-compiled": [BF16, *EXPERTS, "model.experts_per_token=4", "train.compile=true"],
    "bf16": [BF16, TOUCHED],
    "bf16-compiled": [BF16, TOUCHED, "train.compile=true"],
    "bf16-masked": [BF16, "data.mask_documents=true", "model.window=5"],
    "bf16-masked-compiled": [BF16, TOUCHED, "data.mask_documents=true", "model.window=5", "train.compile=true"],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    """bf16 has a launch of its own, so that no failure of a rarer path hides the presets'."""
    cases = {name: {"set": settings, "launch": BF16 in settings} for name, settings in CASES.items()}
    cases["bf16"]["forbid_syncs"] = True
    for name, case in cases.items():
        if name.endswith("_stream"):
            case["delay"] = name.rpartition("-")[2]
    return Launches({name: (1, case) for name, case in cases.items()}, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_matches_plain_adamw(results, corpus, name):
    found = deviations(results(name), plain_run(f"data.path={corpus}", *CASES[name]))
    assert found["losses"] < (1e-3 if BF16 in CASES[name] else 1e-5)
    assert max(found.values()) < (0.1 if BF16 in CASES[name] else 1e-4), found


def test_only_the_tables_optimizer_states_are_on_the_host(results):
    assert results("bf16")["state_on_host"] == [False, True]
    assert results("fp32-on_device")["state_on_host"] == [False, False]
