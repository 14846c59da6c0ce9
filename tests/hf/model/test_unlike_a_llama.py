"""Where transformers' conventions meet the tables and MA-Recall, and what is refused."""

import shutil

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support.llama import IDS, SCALINGS, gradients
from tests.support.models import edit_config, generated, load, relative_error


@pytest.mark.parametrize("options", [{}, {"tables": "host"}, {"recall": True}])
def test_a_hook_on_a_table_sees_and_can_change_its_rows(exports, options):
    model, emptied = load(exports(), **options), load(exports())
    model.model.layers[1].attn.m_proj.register_forward_hook(lambda _, __, rows: 0 * rows)
    emptied.model.layers[1].attn.m_proj.weight.data.zero_()
    assert relative_error(generated(model)[1], generated(emptied)[1]) < 1e-5


@pytest.mark.parametrize("tables", ["device", "host"])
@pytest.mark.parametrize("window", ["null", "5"])
def test_recall_with_a_static_cache_and_with_guessed_tokens(exports, tables, window):
    folder = exports(f"model.window={window}")
    model, options = load(folder, recall=True, tables=tables), {"max_new_tokens": 12, "min_new_tokens": 12}
    assert relative_error(generated(model, cache_implementation="static")[1], generated(load(folder))[1]) < 1e-5
    wanted = load(folder).generate(IDS, **options)
    assert torch.equal(model.generate(IDS, prompt_lookup_num_tokens=3, **options), wanted)
    assert torch.equal(model.generate(IDS, prefill_chunk_size=4, **options), wanted)


@pytest.mark.parametrize("scaling", ["linear", "yarn", "llama3"])
def test_recall_follows_scaled_rope(exports, scaling):
    kv, recalled = (load(exports(), rope_parameters=dict(SCALINGS[scaling]), recall=on) for on in (False, True))
    assert relative_error(generated(recalled)[1], generated(kv)[1]) < 1e-5


def test_rope_theta_as_an_argument(exports):
    wanted = load(exports("model.rope_theta=50"))(IDS).logits
    assert torch.equal(load(exports(), rope_theta=50.0)(IDS).logits, wanted)


def test_the_backbone_trains_beside_tables_on_the_host(exports):
    model = load(exports(), tables="host")
    model.gradient_checkpointing_enable()
    wanted = {name: values for name, values in gradients(load(exports())).items() if "m_proj" not in name}
    torch.testing.assert_close(gradients(model), wanted)
    classifier = AutoModelForSequenceClassification.from_pretrained(exports(), tables="mapped")
    assert torch.equal(classifier.model(IDS)[0], model.eval().model(IDS)[0])


def test_added_tokens_get_the_mean_row_and_may_be_drawn(exports):
    model = load(exports())
    mean = model.model.layers[0].attn.m_proj.weight.mean(0)
    assert model.generation_config.suppress_tokens == [400]
    model.resize_token_embeddings(403, pad_to_multiple_of=5)
    assert torch.equal(model.model.layers[0].attn.m_proj.weight[402], mean)
    assert model.generation_config.suppress_tokens == [403, 404]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"rope_parameters": {"rope_theta": 5.0}}, "two values of rope_theta"),
    ],
)
def test_a_key_that_we_cannot_honour_is_refused(cli, exports, tmp_path, change, reason):
    folder = shutil.copytree(exports(), tmp_path / "edited")
    edit_config(folder, **change)
    with pytest.raises(ValueError, match=reason):
        load(folder)
    cli("export", folder, "--out", tmp_path / "out").refused(reason)


def test_what_cannot_work_says_why(exports):
    with pytest.raises(ValueError, match="dynamic RoPE turns a key"):
        load(exports(), rope_parameters=dict(SCALINGS["dynamic"]), recall=True)
    with pytest.raises(ValueError, match="none that is offloaded"):
        generated(load(exports(), recall=True), cache_implementation="offloaded")
    for model in (load(exports(), tables="host"), load(exports(table_bits=8))):
        with pytest.raises(ValueError, match="cannot be resized"):
            model.resize_token_embeddings(410)


def test_tables_on_the_host_cannot_be_compiled_as_one_graph(exports):
    torch.compiler.reset()
    with pytest.raises(Exception, match="tables on the host are read by another thread"):
        torch.compile(load(exports(), tables="host"), fullgraph=True, backend="eager")(IDS)


def test_projections_split_by_transformers_are_refused(exports):
    """As `tp_plan` leaves them on each of two ranks: narrower, and with nothing to say which heads they are."""
    model = load(exports())
    queries = model.model.layers[0].attn.q_proj
    queries.weight.data = queries.weight.data.chunk(2)[0]
    with pytest.raises(ValueError, match="cannot split the tables by head"):
        model(IDS)


def test_casting_does_not_round_scaled_rope(exports):
    folder = exports('model.rope_scaling={"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4}')
    ids = torch.arange(3, 300)[None]
    assert torch.equal(load(folder).to(torch.bfloat16)(ids).logits, load(folder, dtype=torch.bfloat16)(ids).logits)


@pytest.mark.parametrize(
    "settings", [[], ["model.attention=standard"], ["model.per_layer_size=4", "model.tie_embeddings=true"]]
)
def test_a_trimmed_export_has_no_id_without_text(exports, settings):
    whole, trimmed, ids = (
        load(exports(*settings)),
        load(exports(*settings, trim_vocabulary=True)),
        torch.arange(390, 400)[None],
    )
    torch.testing.assert_close(trimmed(ids).logits, whole(ids).logits[..., :400])
    assert trimmed.generation_config.suppress_tokens is None
