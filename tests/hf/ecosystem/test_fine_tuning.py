"""TRL and PEFT, on a Llama and on MA."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from tests.support.models import load, relative_error
from tests.support.small import ALL_LAYER_TYPES, DEEPSEEK_EXPERTS

TEXTS = ["The state of the Union is strong.", "We have much to do.", "Thank you, and good night."] * 4


def trainer_for(folder, out, peft_config=None, **settings):
    settings = {"max_steps": 8, "learning_rate": 1e-2, "logging_steps": 1, "use_cpu": True} | settings
    return SFTTrainer(
        str(folder),
        SFTConfig(out, save_strategy="no", **settings),
        train_dataset=Dataset.from_dict({"text": TEXTS}),
        peft_config=peft_config,
    )


def train_and_check(trainer, folder):
    """Returns the inputs that the loss fell on."""
    prompt = AutoTokenizer.from_pretrained(folder)(TEXTS[0], return_tensors="pt")
    trainer.train()
    trainer.model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    before, after = (model(**prompt, labels=prompt.input_ids).loss for model in (load(folder), trainer.model))
    assert after < before - 0.1
    return prompt


@pytest.mark.parametrize("packing", [False, True])
def test_sft_trains_every_weight_and_reloads(either, tmp_path, packing):
    trainer = trainer_for(either, tmp_path, packing=packing)
    assert trainer.args.gradient_checkpointing
    assert trainer.train_dataset[0]["input_ids"][-1] == trainer.processing_class.eos_token_id
    prompt = train_and_check(trainer, either)
    trainer.save_model(tmp_path / "tuned")
    tuned, before = load(tmp_path / "tuned"), load(either).state_dict()
    assert torch.equal(tuned(**prompt).logits, trainer.model(**prompt).logits)
    assert not [name for name, values in tuned.state_dict().items() if torch.equal(values, before[name])]


def test_packing_changes_no_tokens_loss(either, tmp_path):
    packed, padded = (
        trainer_for(either, tmp_path, packing=packing, max_steps=1, per_device_train_batch_size=12, bf16=False)
        for packing in (True, False)
    )
    assert len(packed.train_dataset) == 1
    assert packed.train().training_loss == pytest.approx(padded.train().training_loss, rel=1e-5)


def check_lora(folder, out, targets, **options):
    trainer = trainer_for(folder, out, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **options))
    prompt = train_and_check(trainer, folder)
    logits = trainer.model(**prompt).logits
    trainer.save_model(out / "adapter")
    assert torch.equal(PeftModel.from_pretrained(load(folder), out / "adapter")(**prompt).logits, logits)
    trainer.model.merge_and_unload().save_pretrained(out / "merged")
    assert relative_error(load(out / "merged")(**prompt).logits, logits) < 1e-5


def test_lora_on_projections(either, tmp_path):
    check_lora(either, tmp_path, "all-linear")


@pytest.mark.parametrize("on_experts", [False, True])
def test_lora_on_linear_layers_and_experts(exports, tmp_path, on_experts):
    options = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]} if on_experts else {}
    check_lora(exports(*ALL_LAYER_TYPES, *DEEPSEEK_EXPERTS), tmp_path, [] if on_experts else "all-linear", **options)


@pytest.mark.parametrize("fold", [True, False])
def test_lora_on_tables(exports, tmp_path, fold):
    check_lora(exports(fold=fold), tmp_path, ["m_proj"])


def test_recall_uses_the_adapters(exports):
    ids, config = (
        torch.tensor([[1, 50, 60, 50]]),
        LoraConfig(target_modules=["k_proj", "m_proj"], task_type="CAUSAL_LM"),
    )
    texts = []
    for recall in (False, True):
        model = get_peft_model(load(exports(), recall=recall), config)
        torch.manual_seed(0)
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.data.normal_(0, 0.3)
        texts.append(model.generate(ids, max_new_tokens=12).tolist())
    assert texts[0] == texts[1] != load(exports()).generate(ids, max_new_tokens=12).tolist()


def test_lora_refuses_tables_that_cannot_train(exports):
    for model in (load(exports(), tables="host"), load(exports(table_bits=8))):
        with pytest.raises(ValueError, match=r"(HostTable|QuantizedTable)\(\) is not supported"):
            get_peft_model(model, LoraConfig(target_modules=["q_proj", "m_proj"]))


def test_peft_keeps_a_tied_head_tied(exports):
    options = {"target_modules": ["q_proj"], "modules_to_save": ["embeddings"]}
    model = get_peft_model(load(exports("model.tie_embeddings=true")), LoraConfig(ensure_weight_tying=True, **options))
    ids = torch.arange(3, 12)[None]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1).step()
    trained, merged = model(ids).logits, model.merge_and_unload()
    assert torch.equal(merged.lm_head.weight, merged.model.embeddings.weight)
    assert relative_error(merged(ids).logits, trained) < 1e-5
