"""An outside check on the whole backbone: a published Llama, brought in by `train.init_from`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pretrain.config.layout import Layout
from pretrain.config.load import load_config
from pretrain.config.schema import DataConfig
from pretrain.data.prepare.pipeline import prepare
from pretrain.data.run_data import RunData
from pretrain.hf.folder.reader import ModelFolder
from pretrain.train.start.init_from import initial_model
from tests.support.cases import run_cases
from tests.support.small import small_config
from tests.support.texts import json_lines, paragraphs

pytestmark = pytest.mark.thorough
NAME = "HuggingFaceTB/SmolLM2-135M"


def with_a_fourth_kv_head(source, folder):
    """Two ranks do not divide its 9 heads. Zero heads and channels make it 12 and leave its function as it is."""
    folder.mkdir()
    wider, tensors = {576: 768, 192: 256}, {}
    for name, values in load_file(source / "model.safetensors").items():
        padding = [amount for size in reversed(values.shape) for amount in (0, wider.get(size, size) - size)]
        tensors[name] = torch.nn.functional.pad(values.float(), padding) * (0.75**0.5 if values.dim() == 1 else 1)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config |= {
        "hidden_size": 768,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "rms_norm_eps": 0.75 * config["rms_norm_eps"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("tensor", [1, 2, 3])
def test_the_first_loss_is_transformers_own(hub_model, tmp_path, tensor):
    source = hub_model(NAME)
    folder = with_a_fourth_kv_head(source, tmp_path / "wider") if tensor == 2 else source
    (tmp_path / "text.jsonl").write_bytes(json_lines(paragraphs(200)))
    prepare(
        DataConfig(
            path=str(tmp_path / "data"), source=[str(tmp_path / "text.jsonl")], tokenizer=NAME, validation_fraction=0.1
        )
    )
    settings = [
        f"model={json.dumps(vars(ModelFolder(folder).arch))}",
        f"data.path={tmp_path / 'data'}",
        "data.seq_len=128",
    ]
    settings += [f"train.init_from={folder}", f"parallel.tensor={tensor}", "train.steps=1", "train.global_batch_size=2"]
    found = run_cases(tensor, {"llama": {"set": settings, "save": False}}, tmp_path)["llama"]["losses"][0]

    batch = RunData(small_config(*settings)).train.batch(0, 2, Layout(1, 1, 2, 1), 0)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(
            torch.from_numpy(batch.input_ids[0])
        ).logits
    wanted = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten()).item()
    assert wanted < 5, "an untrained model would have 10.8"
    assert found == pytest.approx(wanted, rel=1e-5)


def test_the_graft_preset_fits_it(hub_model):
    config = load_config("graft_smollm2_135M", [f"train.init_from={hub_model(NAME)}"])
    assert initial_model(config).arch.attention == "standard"
