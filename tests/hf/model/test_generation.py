import pytest
import torch
from transformers import AutoTokenizer, TextIteratorStreamer, pipeline

from pretrain.bench.inference import cache_bytes
from pretrain.config.load import load_config
from pretrain.hf.installed_config import MemoryAttentionConfig
from pretrain.hf.installed_model import MemoryAttentionForCausalLM
from pretrain.hf.model import recall, recall_attention
from pretrain.hf.model.keys import config_keys
from pretrain.model.spec.part import Cache as CacheKind
from tests.support.models import generated, load, padded_prompts, random_export, relative_error
from tests.support.small import LLAMAS, VARIANTS


@pytest.fixture(scope="module")
def folder(tmp_path_factory, prepared):
    return random_export(tmp_path_factory.mktemp("export"), prepared, "model.num_layers=5")[0]


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in LLAMAS])
def test_every_cache_and_place_of_tables_generates_the_same(tmp_path, prepared, variant, fold):
    """Left-padded, and past the training context of 16."""
    folder, arch, _ = random_export(tmp_path, prepared, *VARIANTS[variant], fold=fold)
    text, logits = generated(load(folder))
    beams = generated(load(folder), num_beams=3)[0]
    others = [generated(load(folder), use_cache=False)]
    if arch.has_tables:
        for place in ("host", "mapped"):
            assert torch.equal(generated(load(folder, tables=place))[1], logits)
    if arch.why_not_cache(CacheKind.RECALL):
        with pytest.raises(ValueError, match="recall cache cannot be used: this model"):
            load(folder, recall=True)
    else:
        others += [generated(load(folder, recall=True, tables=place)) for place in ("device", "host")]
        assert torch.equal(generated(load(folder, recall=True), num_beams=3)[0], beams)
    for other_text, other_logits in others:
        assert torch.equal(other_text, text)
        assert relative_error(other_logits, logits) < 1e-5


def test_recall_in_pieces_and_in_several_prefills(folder, monkeypatch):
    monkeypatch.setattr(recall_attention, "CPU_BLOCK", 1)
    model, ids = load(folder, recall=True), padded_prompts()["input_ids"]
    cache = recall.RecallCache(model.config)
    parts = [model(part, cache=cache).logits for part in ids.split([4, 3, 1, 1], dim=1)]
    assert relative_error(torch.cat(parts, dim=1), load(folder)(ids).logits) < 1e-5
    cache.crop(-2)
    assert relative_error(model(ids[:, 7:8], cache=cache).logits, parts[2]) < 1e-5


def test_the_recall_cache_grows_in_place_and_leaves_what_it_handed_out_alone():
    layer, keys = recall.RoomyLayer(), torch.randn(2, 3, 200, 4)

    def append(start, stop):
        return layer.update(keys[:, :, start:stop], keys[:, :, start:stop, :0])[0]

    with torch.inference_mode():
        append(0, 190)
        first, second = append(190, 191), append(191, 192)
    assert first.data_ptr() == second.data_ptr() and second.untyped_storage().nbytes() < 1.02 * second.nbytes
    with torch.no_grad():
        seen = [append(token, token + 1) for token in range(192, 200)]
        layer.crop(-2)
        append(0, 1)
        layer.reorder_cache(torch.tensor([1, 0]))
        last = append(1, 2)
    assert all(torch.equal(part, keys[:, :, : part.shape[2]]) for part in (first, second, *seen))
    assert torch.equal(last[:, :, :199], keys[:, :, [*range(198), 0]].flip(0))


def test_both_ways_to_sum_the_tables_rows_agree():
    rows, places, weights = torch.randn(5, 2, 4), torch.randint(5, (3, 11)), torch.rand(3, 2, 3, 11)
    expected = torch.einsum("bhgt,bthd->bhgd", weights, rows[places])
    on_cpu = recall_attention._weighted_rows(recall_attention.TableRows(rows, places), weights)
    torch.testing.assert_close(on_cpu.view_as(expected), expected)
    torch.testing.assert_close(recall_attention._shared_rows(rows, places, weights), expected)


def test_recall_honours_a_hook_on_a_table(folder):
    logits = []
    for options in ({}, {"recall": True}):
        model = load(folder, **options)
        model.model.layers[1].attn.m_proj.register_forward_hook(lambda module, inputs, rows: 2 * rows)
        logits.append(generated(model)[1])
    assert relative_error(*logits) < 1e-5 < relative_error(logits[0], generated(load(folder))[1])


def test_padding_changes_nothing(folder):
    model, prompts = load(folder), padded_prompts()
    alone = model.generate(prompts["input_ids"][1:2, 4:], max_new_tokens=14, min_new_tokens=14)
    assert torch.equal(generated(model)[0][1, 4:], alone[0])


def test_sampling_streaming_pipelines_and_labels(folder):
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    samples = []
    for seed, options in ((1, {}), (1, {"recall": True}), (2, {})):
        sampler = load(folder, **options)
        torch.manual_seed(seed)
        samples.append(generated(sampler, do_sample=True, num_return_sequences=2)[0].tolist())
    assert samples[0] == samples[1] != samples[2]

    prompt, streamer = (
        tokenizer("The state", return_tensors="pt"),
        TextIteratorStreamer(tokenizer, skip_special_tokens=True),
    )
    whole = tokenizer.decode(model.generate(**prompt, max_new_tokens=6, streamer=streamer)[0], skip_special_tokens=True)
    assert "".join(streamer) == whole
    piped = pipeline("text-generation", folder, model_kwargs={"tables": "host", "recall": True})
    assert piped("The state", max_new_tokens=6, do_sample=False)[0]["generated_text"] == whole

    output = model(**prompt, labels=prompt.input_ids, output_hidden_states=True)
    assert output.loss.item() == pytest.approx(
        torch.nn.functional.cross_entropy(output.logits[0, :-1], prompt.input_ids[0, 1:]).item()
    )
    assert len(output.hidden_states) == 6


def test_embeddings_without_ids_are_refused(folder):
    model = load(folder)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="input_ids together with inputs_embeds"):
            call(inputs_embeds=torch.zeros(1, 2, 32))


@pytest.mark.parametrize("prefetch", [(1, 1), (2, 3), (9, 9)])
def test_any_group_and_depth(folder, prefetch):
    model = load(folder, tables="host", prefill_prefetch=prefetch, decode_prefetch=prefetch)
    assert torch.equal(generated(model)[1], generated(load(folder))[1])


@pytest.mark.parametrize("place", ["host", "mapped"])
def test_host_tables_are_no_parameters_and_are_saved(folder, tmp_path, place):
    model = load(folder, tables=place, dtype=torch.bfloat16)
    assert not [name for name in model.state_dict() if "m_proj" in name]
    model.save_pretrained(tmp_path)
    assert torch.equal(generated(load(tmp_path))[1], generated(load(folder, dtype=torch.bfloat16))[1])
    assert {table.device.type for table in model.to("meta").host_tables.tensors.values()} == {"cpu"}


def test_an_error_in_the_worker_reaches_the_caller(folder):
    model, name = load(folder, tables="host"), "layers.3.attn.m_proj.weight"
    table = model.host_tables.tensors[name]
    model.host_tables.tensors[name] = table[:1]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        generated(model)
    model.host_tables.tensors[name] = table
    assert torch.equal(generated(model)[1], generated(load(folder))[1])


def paper_model(preset, *overrides, **options):
    arch = load_config(preset, overrides).model.architecture
    return MemoryAttentionForCausalLM(MemoryAttentionConfig(**config_keys(arch), folded=True), **options).bfloat16()


def test_the_large_models_weights_are_the_papers():
    with torch.device("meta"):
        resident, offloaded = (
            sum(p.nbytes for p in paper_model("ma_2048_20B", tables=t).parameters()) for t in ("device", "host")
        )
    assert (round(offloaded / 2**20), (resident - offloaded) / 2**20) == (2410, 3000)


@pytest.mark.parametrize("preset", ["ma_1024_mqa_10B", "ma_1024_mha_10B"])
def test_the_recall_cache_is_half_the_size(preset):
    model = paper_model(preset, "model.num_layers=2", "model.vocab_size=64", "model.intermediate_size=8")
    ids = torch.zeros(1, 8, dtype=torch.long)
    with torch.no_grad():
        kv, recalled = model(ids).cache, model(ids, cache=recall.RecallCache(model.config)).cache
    assert 0.5 < cache_bytes(recalled) / cache_bytes(kv) <= 0.51
