"""What works on a Llama works on an MA export. Each test runs on both, so that Llama says what is right."""

import copy
import json
import re

import pytest
import torch
import transformers
from transformers import AutoTokenizer, DataCollatorWithFlattening, StaticCache

from tests.support.llama import IDS, SCALINGS, gradients
from tests.support.models import generated, load, padded_prompts, relative_error
from tests.support.small import VARIANTS


@pytest.fixture(params=["standard", "ma", "ngrams_shared_key_gate_window", "every_table"])
def either(request, exports):
    settings = [setting for setting in VARIANTS[request.param] if "window" not in setting]
    return exports(*settings)


def test_the_base_model_gives_the_last_hidden_state(either, tmp_path):
    whole, base = load(either), transformers.AutoModel.from_pretrained(either)
    assert torch.equal(whole.lm_head(base(IDS).last_hidden_state), whole(IDS).logits)
    base.save_pretrained(tmp_path)
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path)(IDS)[0], base(IDS)[0])


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_a_head_keeps_the_backbone_trains_and_reloads(either, tmp_path, head):
    auto = getattr(transformers, f"AutoModelFor{head}")
    model = auto.from_pretrained(either, pad_token_id=0)
    if head != "QuestionAnswering" or model.config.model_type != "llama":  # Llama's has a prefix of its own
        assert torch.equal(model.base_model(IDS)[0], load(either).model(IDS)[0])
    targets = {
        "SequenceClassification": {"labels": torch.tensor([1])},
        "TokenClassification": {"labels": IDS % 2},
        "QuestionAnswering": {"start_positions": torch.tensor([1]), "end_positions": torch.tensor([3])},
    }
    model(IDS, **targets[head]).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.dim() == 2)
    model.save_pretrained(tmp_path)
    assert torch.equal(auto.from_pretrained(tmp_path)(IDS)[0], model(IDS)[0])


def test_attentions_and_hidden_states(either):
    model = load(either, attn_implementation="eager")
    output = model(IDS, output_attentions=True, output_hidden_states=True)
    assert relative_error(output.logits, load(either)(IDS).logits) < 1e-5
    assert [tuple(weights.shape) for weights in output.attentions] == [(1, 4, 11, 11)] * 2
    assert all(torch.allclose(weights.tril().sum(-1), torch.tensor(1.0)) for weights in output.attentions)
    first, _, last = output.hidden_states
    assert torch.equal(first, model.get_input_embeddings()(IDS))
    assert torch.equal(model.lm_head(last), output.logits)
    assert torch.equal(model(IDS, return_dict=False, logits_to_keep=2)[0], model(IDS, logits_to_keep=2).logits)


def test_a_registered_attention_kernel_is_called(either):
    layers = []

    def kernel(module, *arguments, **options):
        layers.append(module.layer_idx)
        return transformers.AttentionInterface()["sdpa"](module, *arguments, **options)

    transformers.AttentionInterface.register("counted", kernel)
    assert torch.equal(load(either, attn_implementation="counted")(IDS).logits, load(either)(IDS).logits)
    assert layers == [0, 1]


@pytest.mark.parametrize("use_cache", [True, False])
def test_packed_samples_do_not_see_each_other(either, use_cache):
    model, (first, second) = load(either), IDS[0].split([5, 6])
    packed = DataCollatorWithFlattening()([{"input_ids": part.tolist()} for part in (first, second)])
    options = {"use_cache": use_cache and model.config.model_type != "llama"}  # with a cache, Llama's do
    assert relative_error(model(**packed, **options).logits[:, 5:], model(second[None]).logits) < 1e-5


def test_a_static_cache(either):
    text, logits = generated(load(either))
    static_text, static_logits = generated(load(either), cache_implementation="static")
    assert torch.equal(static_text, text)
    assert relative_error(static_logits, logits) < 1e-5


def test_assisted_generation(either):
    model, options = load(either), {"max_new_tokens": 12, "min_new_tokens": 12}
    wanted = model.generate(IDS, **options)
    assert torch.equal(model.generate(IDS, prompt_lookup_num_tokens=3, **options), wanted)
    assert torch.equal(model.generate(IDS, assistant_model=load(either, dtype=torch.bfloat16), **options), wanted)
    assert torch.equal(model.generate(IDS, prefill_chunk_size=4, **options), wanted)


@pytest.mark.parametrize("static", [False, True])
def test_it_compiles_as_one_graph(either, static):
    model, prompts = load(either), padded_prompts()
    options = {"cache": StaticCache(model.config, 9)} if static else {}
    torch.compiler.reset()
    with torch.no_grad():
        found = torch.compile(model, fullgraph=True, backend="aot_eager")(**prompts, **options).logits
    real = prompts["attention_mask"].bool()
    assert relative_error(found[real], model(**prompts).logits[real]) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_layers_twice_for_the_same_gradients(either, reentrant):
    model, calls = load(either), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(gradients(model), gradients(load(either)))
    assert len(calls) == 2


def test_layers_offloaded_to_disk(either, tmp_path):
    model = load(either)
    places = {f"model.{name}": "cpu" for name, _ in model.model.named_children() if name != "layers"}
    places |= {"model.layers.0": "disk", "model.layers.1": "disk", "lm_head": "cpu"}
    offloaded = load(either, device_map=places, offload_folder=tmp_path)
    assert all(weight.is_meta for weight in offloaded.model.layers.parameters())
    assert torch.equal(generated(offloaded)[1], generated(model)[1])


@pytest.mark.parametrize("size", [401, 410, 400])
def test_resizing_keeps_the_old_logits_and_reloads(either, tmp_path, size):
    model, kept = load(either), min(size, 401)
    before = model(IDS).logits
    model.resize_token_embeddings(size)
    by_token = [module for name, module in model.named_modules() if not re.search("m_ngrams|engram", name)]
    assert {len(module.weight) for module in by_token if isinstance(module, torch.nn.Embedding)} == {size}
    assert relative_error(model(IDS).logits[..., :kept], before[..., :kept]) < 1e-6
    model.save_pretrained(tmp_path)
    newest = torch.tensor([[1, size - 1, 5]])
    assert torch.equal(load(tmp_path)(newest).logits, model(newest).logits)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_rope_is_llamas_however_it_is_asked_for(exports, tmp_path, scaling):
    """An MA model with projected values and empty tables is a Llama."""
    llama, twin = exports.twins
    ids = IDS.repeat(1, 3)
    scaled = SCALINGS[scaling] | {"rope_theta": 10_000.0}
    wanted = load(llama, rope_parameters=dict(scaled))(ids).logits
    assert relative_error(load(llama)(ids).logits, wanted) > 0.01
    models = [load(twin, rope_parameters=dict(SCALINGS[scaling]))]
    models[0].save_pretrained(tmp_path / "saved")
    models.append(load(tmp_path / "saved"))
    for key in ("rope_scaling", "rope_parameters"):
        config = json.loads((twin / "config.json").read_text()) | {key: SCALINGS[scaling]}
        (tmp_path / "saved" / "config.json").write_text(json.dumps(config))
        models.append(load(tmp_path / "saved"))
    for model in models:
        assert relative_error(model(ids).logits, wanted) < 1e-5


@pytest.mark.parametrize(
    "change", [{"rms_norm_eps": 0.5}, {"num_hidden_layers": 1}, {"is_causal": False}, {"attention_dropout": 0.5}]
)
def test_other_config_keys_act_as_on_a_llama(exports, change):
    def logits(folder, **keys):
        config = transformers.AutoConfig.from_pretrained(folder)
        config.update(keys)
        model = load(folder, config=config).train()
        torch.manual_seed(0)
        return model(IDS).logits

    llama, twin = exports.twins
    assert relative_error(logits(llama), logits(llama, **change)) > 0.01
    assert relative_error(logits(twin, **change), logits(llama, **change)) < 1e-5


def test_a_copy_is_independent(either):
    model = load(either)
    other = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert torch.equal(other(IDS).logits, load(either)(IDS).logits)


def test_a_new_model_from_the_config_starts_near_uniform(either):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(either))
    assert model(IDS, labels=IDS).loss.item() == pytest.approx(torch.tensor(401.0).log().item(), abs=0.2)


def test_special_tokens_typed_as_text_are_one_id(either):
    tokenizer = AutoTokenizer.from_pretrained(either)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|user|>"]})
    ids = tokenizer(f"<|user|>hi{tokenizer.eos_token}", add_special_tokens=False).input_ids
    assert (ids[0], ids[-1]) == (400, tokenizer.eos_token_id)


@pytest.mark.parametrize("attention", ["memory", "standard"])
def test_ids_that_the_tokenizer_lacks_are_never_drawn(exports, attention):
    model = load(exports(f"model.attention={attention}", "model.vocab_size=800"))
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 20, "num_return_sequences": 5}
    assert model.generate(IDS, **options).max() < 400 <= model.generate(IDS, suppress_tokens=[0], **options).max()


def test_the_path_may_be_given_by_its_name(either):
    assert type(load(either)).from_pretrained(pretrained_model_name_or_path=either).config.vocab_size == 401
