"""`make test-vllm` installs vLLM in an environment of its own, and runs these."""

import os
import re
import urllib.request
from pathlib import Path

import pytest
import torch

from tests.support.models import load
from tests.support.serving import SHAPE, fine_tune_as_the_page_says, post, reply_as_the_page_says, server
from tests.support.small import ENGRAM, HYBRID_LAYERS, LOCAL_GLOBAL, NGRAMS, VARIANTS

VLLM = Path(os.environ.get("PRETRAIN_TEST_VLLM", ""))
pytestmark = pytest.mark.skipif(not VLLM.name, reason="vLLM is no dependency: `make test-vllm` runs these")

ON_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
CASES = {
    "grouped": (1, [], {}),
    "grouped_tp2": (2, [], {}),
    "mha_tp2_4_bits": (2, ["model.num_kv_heads=4"], {"table_bits": 4}),
    "one_kv_head_tp2_unfolded": (
        2,
        ["model.num_kv_heads=1", "model.gate=true", "model.qk_norm=true", "model.window=40", "model.memory_layers=[1]"],
        {"fold": False},
    ),
    "per_layer": (1, ["model.per_layer_size=16", "model.memory_gate=hidden"], {}),
    "local_global": (1, [*LOCAL_GLOBAL, "model.window=40"], {}),
    "ngrams_shared_tp2": (2, [*NGRAMS, "model.ngram_shared=true", "model.memory_gate=key"], {"tables": "host"}),
    "engram_in_local_layers": (1, [*ENGRAM, *LOCAL_GLOBAL, "model.window=40"], {}),
    "every_table_as_the_manual_says": (
        1,
        [*VARIANTS["every_table"], "model.merge_tokens=true"],
        {"tables": "host", "cache": "recall", "table_bits": 8},
    ),
    "llama": (1, ["model.attention=standard"], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_its_log_probabilities_are_ours(exports, tmp_path, case):
    ranks, settings, options = CASES[case]
    folder = exports(*SHAPE, *settings, trim_vocabulary=True, **options)
    model, first = load(folder), torch.randint(3, 400, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    command = [VLLM, "serve", folder, "--trust-remote-code", "--dtype", "float32", "--tensor-parallel-size", ranks]
    command += ["--enable-prefix-caching", "--enable-chunked-prefill", "--max-num-batched-tokens", 48]
    command += ["--max-num-seqs", 4, "--enforce-eager"]
    # With no option of the test's own, it compiles, and takes long prompts together in one pass.
    command = command[:6] if "manual" in case else command
    with server(command, tmp_path, ON_CPU) as port:
        for prompts in ([first], [[*first[:256], 7, 8], first[:1], first[100:], [*first[100:229], 9]]):
            request = {"max_tokens": 8, "logprobs": 1, "ignore_eos": True, "return_token_ids": True}
            choices = post(port, "/v1/completions", model=str(folder), prompt=prompts, **request)["choices"]
            for prompt, choice in zip(prompts, choices, strict=True):
                new = choice["token_ids"]
                ours = model(torch.tensor([prompt + new])).logits[0, -9:-1].log_softmax(-1)[range(8), new]
                print("largest gap:", (torch.tensor(choice["logprobs"]["token_logprobs"]) - ours).abs().max().item())
                assert choice["logprobs"]["token_logprobs"] == pytest.approx(ours.tolist(), abs=1e-4)
        metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert float(re.findall(r"vllm:prefix_cache_hits_total\S* (\S+)\n", metrics)[-1]) > 0


def test_from_a_run_to_a_chat_server(tmp_path, prepared):
    fine_tune_as_the_page_says(tmp_path, prepared)
    assert reply_as_the_page_says(VLLM, tmp_path, env=ON_CPU) == "It is strong."


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        (HYBRID_LAYERS, [], r"an engine with a paged cache \(vllm\) cannot supply"),
        (NGRAMS, ["--pipeline-parallel-size", 2], "not been tested in vLLM with pipeline"),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(exports, tmp_path, settings, options, reason):
    folder = exports(*SHAPE, *settings, trim_vocabulary=True)
    command = [VLLM, "serve", folder, "--trust-remote-code", "--dtype", "float32", "--enforce-eager", *options]
    with pytest.raises(AssertionError, match=reason), server(command, tmp_path, ON_CPU):
        pass


def test_ids_without_text_are_refused_with_the_cure(exports, tmp_path):
    command = [VLLM, "serve", exports(*SHAPE), "--trust-remote-code", "--dtype", "float32", "--enforce-eager"]
    with pytest.raises(AssertionError, match="--trim-vocabulary"), server(command, tmp_path, ON_CPU):
        pass
