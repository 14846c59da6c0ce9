"""N-grams and Engram's convolution read earlier tokens, which must be the right ones under every mask and cache."""

import pytest
import torch
from transformers import DynamicCache

from pretrain.bench.inference import cache_bytes
from pretrain.evaluation.evaluated_model import load_for_evaluation
from pretrain.evaluation.harness_model import HarnessModel
from tests.support.llama import IDS
from tests.support.models import generated, load, padded_prompts, relative_error
from tests.support.small import VARIANTS


@pytest.fixture(params=["ngrams", "ngrams_shared_key_gate_window", "every_table"])
def folder(request, exports):
    return exports(*VARIANTS[request.param])


def test_left_padding_changes_nothing(folder):
    model, prompts = load(folder), padded_prompts()
    text, logits = generated(model)
    for row, real in enumerate(prompts["attention_mask"].sum(1)):
        assert relative_error(logits[:, row], model(text[row, None, 9 - real : -1]).logits[0, -14:]) < 1e-5


@pytest.mark.parametrize("dimensions", [2, 4])
def test_padding_between_turns_is_skipped(exports, dimensions):
    model, real = load(exports(*VARIANTS["every_table"])), torch.tensor([[1, 1, 1, 0, 0, 1, 1, 0, 1, 1, 1]]).bool()
    mask = real if dimensions == 2 else (torch.ones(11, 11).tril().bool() & real)[None, None]
    found = model(IDS, attention_mask=mask, position_ids=real.cumsum(1) - 1).logits[real]
    assert relative_error(found, model(IDS[real][None]).logits[0]) < 1e-5


@pytest.mark.parametrize("bias", [torch.finfo(torch.float32).min, -1e4])
def test_a_mask_of_documents_cuts_ngrams_too(exports, bias):
    model, document = load(exports(*VARIANTS["every_table"])), torch.arange(11) >= 5
    hidden = ~((document[:, None] == document) & torch.ones(11, 11).tril().bool())
    mask = (hidden * bias)[None, None]
    assert relative_error(model(IDS, attention_mask=mask).logits[:, 5:], model(IDS[:, 5:]).logits) < 1e-5


@pytest.mark.parametrize("recall", [False, True])
def test_static_caches_guessed_tokens_and_chunks(folder, recall):
    model, plain, options = load(folder, recall=recall), load(folder), {"max_new_tokens": 12, "min_new_tokens": 12}
    assert (
        relative_error(generated(model, cache_implementation="static")[1], generated(plain, use_cache=False)[1]) < 1e-5
    )
    wanted = plain.generate(IDS, use_cache=False, **options)
    assert torch.equal(model.generate(IDS, prompt_lookup_num_tokens=3, **options), wanted)
    assert torch.equal(model.generate(IDS, prefill_chunk_size=4, **options), wanted)


def test_beams_carry_their_own_tokens(folder):
    assert torch.equal(
        generated(load(folder), num_beams=3)[0], generated(load(folder), num_beams=3, use_cache=False)[0]
    )


def test_a_cache_that_was_made_without_a_config(exports):
    model, cache = load(exports(*VARIANTS["every_table"])), DynamicCache()
    parts = [model(part, cache=cache).logits for part in IDS.split([1, 6, 4], dim=1)]
    assert relative_error(torch.cat(parts, dim=1), model(IDS).logits) < 1e-5


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.03), (4, 0.5)])
def test_quantised_tables_of_every_kind(exports, bits, bound):
    folder = exports(*VARIANTS["every_table"], table_bits=bits)
    model = load(folder)
    assert [name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)] == [
        "model.embeddings"
    ]
    assert 0 < relative_error(model(IDS).logits, load(exports(*VARIANTS["every_table"]))(IDS).logits) < bound
    assert relative_error(generated(load(folder, tables="mapped", recall=True))[1], generated(model)[1]) < 1e-5


def test_lm_eval_scores_a_batch_as_it_does_each_alone(exports, tmp_path):
    loaded = load_for_evaluation(str(exports(*VARIANTS["ngrams"])), tmp_path, "fp32")
    texts = [IDS[0].tolist(), IDS[0, 4:].tolist()]
    scores = HarnessModel(loaded, 2, 64)._loglikelihood_tokens(
        [(None, ids[:2], ids[2:]) for ids in texts], disable_tqdm=True
    )
    for ids, (found, _) in zip(texts, scores, strict=True):
        logits = loaded.model(torch.tensor([ids[:-1]])).logits[0, 1:]
        assert found == pytest.approx(logits.log_softmax(-1)[range(len(logits)), ids[2:]].sum().item(), abs=1e-4)


def test_what_cannot_supply_the_earlier_tokens_is_refused(exports):
    model = load(exports(*VARIANTS["ngrams"]))
    with pytest.raises(ValueError, match="holds no token IDs"):
        model(IDS, cache=load(exports())(IDS).cache)
    with pytest.raises(ValueError, match="neither quantised nor offloaded"):
        model(IDS, cache=DynamicCache(config=model.config, offloading=True))
    for kernel in ("vllm", "paged|sdpa"):
        model.config._attn_implementation = kernel
        with pytest.raises(ValueError, match="an engine with a paged cache"):
            model(IDS)


def test_mla_and_recall_meet_at_equal_cache_bytes(exports):
    latent, recalled = load(exports(*VARIANTS["latent"])), load(exports(), recall=True)
    ids_and_positions = 8 * IDS.numel()
    assert cache_bytes(latent(IDS).cache) == cache_bytes(recalled(IDS).cache) - ids_and_positions


def test_mla_prefills_a_static_cache_in_chunks(exports):
    model = load(exports(*VARIANTS["latent"]))
    assert torch.equal(generated(model, cache_implementation="static", prefill_chunk_size=4)[0], generated(model)[0])


def test_a_shared_table_offloaded_to_disk(exports, tmp_path):
    folder = exports(*VARIANTS["ngrams_shared_key_gate_window"])
    places = {f"model.{name}": "cpu" for name, _ in load(folder).model.named_children() if name != "layers"}
    places |= {"model.m_ngrams": "disk", "model.layers.0": "disk", "model.layers.1": "cpu", "lm_head": "cpu"}
    assert torch.equal(load(folder, device_map=places, offload_folder=tmp_path)(IDS).logits, load(folder)(IDS).logits)


@pytest.mark.parametrize("recall", [False, True])
@pytest.mark.parametrize("variant", ["ngrams", "every_table"])
@torch.no_grad()
def test_a_windows_cache_keeps_the_tokens_before_a_long_stretch_of_padding(exports, variant, recall):
    model = load(exports(*VARIANTS[variant], "model.window=10"), recall=recall)
    ids = torch.randint(3, 400, (1, 26), generator=torch.Generator().manual_seed(0))
    real = torch.tensor([[1] * 8 + [0] * 12 + [1] * 6])
    options = {"attention_mask": real, "position_ids": real.cumsum(1) - 1}
    cache = None
    for start, stop in ((0, 8), (8, 20), (20, 26)):
        part = {"attention_mask": real[:, :stop], "position_ids": options["position_ids"][:, start:stop]}
        found = model(ids[:, start:stop], cache=cache, use_cache=True, **part)
        cache = found.cache
    assert relative_error(found.logits, model(ids, use_cache=False, **options).logits[:, 20:]) < 1e-5
    with pytest.raises(ValueError, match="out of a static cache's window"):
        model.generate(ids, attention_mask=real, max_new_tokens=2, cache_implementation="static")
