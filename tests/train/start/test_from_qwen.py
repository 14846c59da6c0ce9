"""`train.init_from` with directories that transformers wrote for Qwen3 and Qwen3-MoE."""

import shutil

import pytest
import torch
import transformers

from pretrain.common.errors import UserError
from pretrain.config.layout import Layout
from pretrain.data.run_data import RunData
from pretrain.hf.export.writer import export
from pretrain.train.start.init_from import initial_model
from tests.support.launches import TP2, Launches
from tests.support.models import edit_config, load, relative_error
from tests.support.small import small_config

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 44, "vocab_size": 401, "head_dim": 12}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.25, "rope_theta": 1e6}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]}
GRAFT = ["train.graft=true", "model.value_source=projection", "train.steps=2"]
LAYOUTS = {"dense": [TP2], "by_expert": ["parallel.expert=2"], "stacked": [TP2, "train.freeze_backbone=true"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    root, moe = tmp_path_factory.mktemp("qwen"), transformers.Qwen3MoeConfig(**SHAPE, **ROUTED)
    dense = transformers.Qwen3Config(**SHAPE, tie_word_embeddings=True)
    transformers.Qwen3ForCausalLM(dense).save_pretrained(root / "dense")
    transformers.Qwen3MoeForCausalLM(moe).save_pretrained(root / "by_expert", max_shard_size="50KB")
    transformers.Qwen3MoeForCausalLM(moe).save_pretrained(root / "stacked", save_original_format=False)
    return {name: root / name for name in LAYOUTS}


def as_advised(folder):
    settings = [f"train.init_from={folder}", *GRAFT]
    with pytest.raises(UserError, match="different architecture") as refusal:
        initial_model(small_config(*settings))
    return [*settings, *str(refusal.value).split(" --set ")[1:]]


@pytest.fixture(scope="module")
def results(folders, corpus, tmp_path_factory):
    cases = {name: (2, {"set": [*as_advised(folder), *LAYOUTS[name]]}) for name, folder in folders.items()}
    return Launches(cases, corpus, tmp_path_factory)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_graft_starts_at_the_models_own_loss(folders, results, corpus, name):
    config = small_config(f"data.path={corpus}", *as_advised(folders[name]))
    batch = RunData(config).train.batch(0, 7, Layout(1, 1, 7, 1), 0)
    logits = load(folders[name])(torch.from_numpy(batch.input_ids[0]).long()).logits
    wanted = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), torch.from_numpy(batch.targets[0]).long().flatten()
    )
    assert results(name)["losses"][0] == pytest.approx(wanted.item(), rel=1e-5)
    assert results(name)["table_norms"][-1] > 0


def test_it_exports_as_it_is(folders, prepared, tmp_path):
    export(str(folders["by_expert"]), tmp_path / "export", tokenizer=str(prepared / "tokenizer"))
    ids = torch.arange(12)[None]
    assert relative_error(load(tmp_path / "export")(ids).logits, load(folders["by_expert"])(ids).logits) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decoder_sparse_step": 2}, "only leading ones"),
        ({"mlp_only_layers": [1]}, "only leading ones"),
        ({"use_sliding_window": True, "sliding_window": 4}, "use_sliding_window"),
        ({"num_local_experts": 8, "num_experts": 8}, "has shape"),
    ],
)
def test_what_we_do_not_compute_is_refused(folders, tmp_path, changes, message):
    edit_config(folder := shutil.copytree(folders["by_expert"], tmp_path / "edited"), **changes)
    with pytest.raises(UserError, match=message):
        initial_model(small_config(f"train.init_from={folder}"))
