"""The CUDA path on one GPU. `make gpu-check` runs these."""

import pytest
import torch

from pretrain.model import kernels
from tests.support.adamw import deviations, plain_run
from tests.support.cases import run_cases
from tests.support.commands import Job
from tests.support.launches import SEQUENCE, TOUCHED, TP2
from tests.support.models import generated, load, random_export, relative_error
from tests.support.small import VARIANTS
from tests.train.test_table_sets_parity import EVERY, LATENT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and `make gpu-check`")
BF16 = "train.precision=bf16"
MUON = ["optimizer.name=muon", "optimizer.z_loss=0.01", *VARIANTS["wide_heads_tied"]]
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
    "bf16": [BF16, TOUCHED],
    "bf16-compiled": [BF16, TOUCHED, "train.compile=true"],
    "bf16-masked": [BF16, "data.mask_documents=true", "model.window=5"],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, corpus):
    cases = {name: {"set": [f"data.path={corpus}", *settings]} for name, settings in CASES.items()}
    cases["bf16"]["forbid_syncs"] = True
    for name, case in cases.items():
        if name.endswith("_stream"):
            case["delay"] = name.rpartition("-")[2]
    return run_cases(1, cases, tmp_path_factory.mktemp("cuda"))


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_matches_plain_adamw(results, corpus, name):
    found = deviations(results[name], plain_run(f"data.path={corpus}", *CASES[name]))
    assert found["losses"] < (1e-3 if BF16 in CASES[name] else 1e-5)
    assert max(found.values()) < (0.1 if BF16 in CASES[name] else 1e-4), found


def test_only_the_tables_optimizer_states_are_on_the_host(results):
    assert results["bf16"]["state_on_host"] == [False, True]
    assert results["fp32-on_device"]["state_on_host"] == [False, False]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_plain_adamw(tmp_path, corpus):
    # One data rank owns nothing of the mix's one number.
    settings = [f"data.path={corpus}", "model.memory_mix=lerp"]
    layouts = {"dp2": [], "dp2-touched": [TOUCHED], "tp2": [TP2, TOUCHED], "sequence": [TP2, TOUCHED, SEQUENCE]}
    cases = {name: {"set": [*settings, *layout]} for name, layout in layouts.items()}
    cases |= {f"{name}-muon": {"set": [*cases[name]["set"], *MUON]} for name in ("dp2-touched", "tp2")}
    for name, result in run_cases(2, cases, tmp_path).items():
        assert max(deviations(result, plain_run(*settings, *MUON * name.endswith("muon"))).values()) < 1e-4


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, corpus):
    calm, job = (Job(tmp_path / name, corpus, BF16, TOUCHED, "train.deterministic=true") for name in "ab")
    with calm.start(ranks=1) as running:
        job.run("train.stop_at_step=4").ok()
        job.run().ok()
        running.finish().ok()
    job.assert_same_as(calm)


@pytest.mark.parametrize("variant", ["ma", "gate_qk_norm_window", "every_table"])
def test_host_tables_and_recall(tmp_path, prepared, variant):
    folder, _, _ = random_export(tmp_path, prepared, "model.num_layers=6", *VARIANTS[variant])
    text, logits = generated(load(folder).cuda())
    for place in ("host", "mapped"):
        model = load(folder, tables=place, device_map="cuda")
        assert all(table.is_cpu for table in model.host_tables.tensors.values())
        # A slow layer lets the copy stream run ahead, and overwrite any rows that it wrongly takes for free.
        model.model.layers[0].register_forward_pre_hook(lambda *_: torch.cuda._sleep(5_000_000))
        assert torch.equal(generated(model)[1], logits)
    recalled_text, recalled = generated(load(folder, recall=True).cuda())
    assert torch.equal(recalled_text, text)
    assert relative_error(recalled, logits) < 1e-5
    first_steps = [
        generated(load(folder, recall=recall, dtype=torch.bfloat16).cuda())[1][:2] for recall in (True, False)
    ]
    assert relative_error(*first_steps) < 0.05


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.parametrize("source", ["torch", "flash-attn"])
def test_flash_attention_matches_sdpa(monkeypatch, source, documents, window):
    if source == "torch":
        monkeypatch.setattr(kernels, "flash_attn", None)
    elif kernels.flash_attn is None:
        pytest.skip("flash-attn is not installed")
    shapes = [(2, 640, 8, 64), (2, 640, 2, 64), (2, 640, 2, 64)]
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    boundaries = torch.tensor([0, 20, 640, 641, 1280], dtype=torch.int32, device="cuda") if documents else None
    found = []
    for flash in (True, False):
        mask = kernels.causal_mask(inputs[0][..., 0, 0], flash=flash, window=window, boundaries=boundaries)
        mixed = kernels.attend(*inputs, mask)
        found.append([mixed, *torch.autograd.grad(mixed.square().sum(), inputs)])
    assert max(map(relative_error, *found)) < 0.03


@pytest.mark.parametrize(("flash", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_masks_memory_is_linear_in_the_length(flash, dtype):
    def peak(tokens):
        q = torch.randn(1, tokens, 2, 64, device="cuda", dtype=dtype, requires_grad=True)
        boundaries = torch.tensor([0, 100, tokens], dtype=torch.int32, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        kernels.attend(q, q, q, kernels.causal_mask(q[..., 0, 0], flash=flash, boundaries=boundaries)).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(32_768) < 5 * peak(8192)
