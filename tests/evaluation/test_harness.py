import json

import pytest
import torch
from transformers import AutoTokenizer

from pretrain.evaluation.evaluated_model import load_for_evaluation
from pretrain.evaluation.fetch import fetch_split
from pretrain.evaluation.harness_model import HarnessModel
from pretrain.report.results import AVERAGED
from tests.support.commands import BIN, PRETRAIN, fingerprint_of, run
from tests.support.models import load
from tests.support.tasks import CHOICES, write_tasks


def test_the_papers_suite_on_a_run(cli, trained, tmp_path):
    printed = (
        cli("eval", trained, "--out", tmp_path / "out", "--data", write_tasks(tmp_path / "data"), "--limit", 2).ok().out
    )
    result = json.loads((tmp_path / "out" / "eval.json").read_text())
    mean = sum(result["results"][task][f"{metric},none"] for task, metric in AVERAGED.items()) / 7
    assert result["average"]["acc"] == pytest.approx(mean)
    assert f"{100 * mean:.2f}" in next(line for line in printed.splitlines() if line.startswith("average"))
    assert "PARTIAL: hellaswag used 2 of its 10,042 examples." in printed

    # The harness must see BOS, as training did.
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out" / "last-scored-export")
    ids, start = (
        torch.tensor(tokenizer("The state of the union").input_ids),
        len(tokenizer("The state of the").input_ids),
    )
    logits = load(tmp_path / "out" / "last-scored-export")(ids[None]).logits[0]
    by_hand = torch.nn.functional.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="sum").exp().item()
    assert ids[0] == tokenizer.bos_token_id
    assert result["results"]["lambada_openai"]["perplexity,none"] == pytest.approx(by_hand, rel=1e-4)


def test_log_likelihoods_are_summed_in_fp32_and_text_stays_text(exports, tmp_path):
    loaded = load_for_evaluation(str(exports()), tmp_path, "bf16")
    harness = HarnessModel(loaded, 1, 64)
    ids = harness.tok_encode("The state of the Union </s> is strong, and so are we.")
    assert loaded.tokenizer.eos_token_id not in ids
    ((found, _),) = harness._loglikelihood_tokens([(None, ids[:1], ids[1:])], disable_tqdm=True)
    logits = loaded.model(torch.tensor([ids[:-1]])).logits[0].double()
    assert found == pytest.approx(logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].sum().item(), abs=1e-3)


def test_answers_longer_than_the_context_are_scored(cli, trained, tmp_path):
    data, long = write_tasks(tmp_path / "data"), "twist the lid and " * 20
    (data / "piqa" / "validation.jsonl").write_text(json.dumps({"goal": "Open", "sol1": long, "sol2": "a", "label": 1}))
    (data / "triviaqa").mkdir()
    (data / "triviaqa" / "validation.jsonl").write_text(json.dumps({"question": "Who?", "answer": {"aliases": ["Al"]}}))
    cli("export", trained, "--out", tmp_path / "export", "--unfolded").ok()
    own_export = fingerprint_of(tmp_path / "export")
    printed = cli("eval", trained, "--out", tmp_path, "--data", data, "--tasks", "piqa,triviaqa").ok().out
    results = json.loads((tmp_path / "eval.json").read_text())["results"]
    assert (results["piqa"]["acc,none"], results["triviaqa"]["exact_match,remove_whitespace"]) == (1, 0)
    assert "context is 16, not 2,048" in printed
    assert fingerprint_of(tmp_path / "export") == own_export


@pytest.mark.slow
def test_bad_tasks_and_data(cli, untrained, tmp_path):
    command = ["eval", untrained, "--out", tmp_path / "out", "--data", write_tasks(tmp_path / "data"), "--tasks"]
    cli(*command, "winograde").refused("Did you mean winogrande?")
    cli(*command, "sciq").refused("sciq/test.jsonl", "pretrain fetch")
    (tmp_path / "data" / "piqa" / "validation.jsonl").write_text('{"other": 1}\n')
    cli(*command, "piqa").refused("validation.jsonl does not have the fields")
    (tmp_path / "data" / "piqa" / "validation.jsonl").write_text("{}\n{")
    cli(*command, "piqa").refused("line 2")


def test_without_data_or_network_it_says_to_fetch(untrained, tmp_path):
    run([*PRETRAIN, "eval", untrained, "--out", tmp_path], env={"HF_HUB_OFFLINE": "1"}).refused("pretrain fetch")


def test_a_fetched_split_has_the_rows_of_the_data_set(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "test.jsonl").write_text('{"text": "é", "choices": {"label": ["A"]}}\n', encoding="utf-8")
    fetch_split(str(tmp_path / "set"), None, "test", tmp_path / "task" / "test.jsonl")
    assert json.loads((tmp_path / "task" / "test.jsonl").read_text()) == {"text": "é", "choices": {"label": ["A"]}}


@pytest.mark.slow
def test_the_stock_command_agrees(cli, untrained, tmp_path):
    import lm_eval.tasks

    data = write_tasks(tmp_path / "data")
    task = {
        "include": f"{lm_eval.tasks.__path__[0]}/lambada/lambada_openai.yaml",
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data / "lambada_openai" / "test.jsonl")}},
    }
    (data / "local.yaml").write_text(json.dumps(task))
    options = ["--tasks", "local", "--include_path", data, "--device", "cpu", "--output_path", tmp_path / "stock"]
    environment = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    run(
        [BIN / "lm_eval", "--model", "hf", "--model_args", f"pretrained={untrained},trust_remote_code=True", *options],
        env=environment,
    ).ok()
    cli("eval", untrained, "--out", tmp_path, "--data", data, "--tasks", "lambada_openai").ok()
    stock = json.loads(next((tmp_path / "stock").rglob("results*.json")).read_text())["results"]["local"]
    ours = json.loads((tmp_path / "eval.json").read_text())["results"]["lambada_openai"]
    assert ours["perplexity,none"] == pytest.approx(stock["perplexity,none"], rel=1e-4)


@pytest.mark.thorough
def test_gpt2_gets_its_published_winogrande_score(cli, shared, hub_model, tmp_path):
    cli(
        "eval",
        hub_model("openai-community/gpt2"),
        "--out",
        tmp_path,
        "--data",
        shared / "eval",
        "--tasks",
        "winogrande",
    ).ok()
    assert round(json.loads((tmp_path / "eval.json").read_text())["results"]["winogrande"]["acc,none"], 4) == 0.5162


def test_examples_a_length_and_several_copies(cli, exports, tmp_path):
    data = write_tasks(tmp_path / "data")
    rows = [
        {"question": f"What falls {'down ' * n}?", "answerKey": "AB"[n % 2]} | {"choices": CHOICES["choices"]}
        for n in range(5)
    ]
    (data / "arc_easy" / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (data / "lambada_openai" / "test.jsonl").write_text(
        "\n".join(json.dumps({"text": f"We are {n} states"}) for n in range(5))
    )
    command = ["eval", exports(), "--out", tmp_path / "out", "--data", data, "--tasks", "arc_easy,lambada_openai"]

    def scored(*options):
        cli(*command, *options).ok()
        result = json.loads((tmp_path / "out" / "eval.json").read_text())
        return result["results"]["lambada_openai"]["perplexity,none"], result["results"]["arc_easy"]["acc,none"], result

    cli(*command, "--shots", 2).refused("train.jsonl", "--few-shot")
    (data / "arc_easy" / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    plain, long = scored("--length", 128), scored("--shots", 2, "--length", 128)
    assert long[2]["shots"] == {"arc_easy": 2, "lambada_openai": 2}
    assert {"the length is 128, not 2,048.", "the prompts have 2 examples, not none."} <= set(long[2]["partial"])
    assert scored("--shots", 2, "--length", 128, "--gpus", 2)[:2] == pytest.approx(long[:2], rel=1e-5)
    assert len({round(score[0], 1) for score in (plain, long, scored("--shots", 2))}) == 3
