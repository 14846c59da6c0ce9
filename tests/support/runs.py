"""Run folders with loss curves whose answer is known."""

import json

import numpy as np

from pretrain.config.load import load_config
from pretrain.report.results import AVERAGED

TOKENS = np.arange(1, 401) * 2048


def law(tokens, speed=1.0):
    return 2 + 30 * (tokens * speed) ** -0.25


def write_run(
    folder,
    speed=1.0,
    *overrides,
    preset="std_tiny",
    noise=0.0,
    seconds_a_step=1.0,
    state="finished",
    data="a",
    tokenizer="t",
):
    folder.mkdir(parents=True)
    wobble = np.random.default_rng(int(speed * 1000)).normal(0, noise, len(TOKENS))
    records = [
        {
            "step": step,
            "tokens": int(tokens),
            "loss": law(tokens, speed) + error,
            "train_seconds": step * seconds_a_step,
        }
        | ({"val_loss": law(tokens, speed)} if step % 10 == 0 else {})
        for step, (tokens, error) in enumerate(zip(TOKENS, wobble, strict=True), start=1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "config.json").write_text(load_config(preset, overrides).model_dump_json())
    (folder / "status.json").write_text(
        json.dumps(
            {
                "format_version": 1,
                "state": state,
                "data_fingerprint": data,
                "tokenizer_fingerprint": tokenizer,
                "checkpoint_step": 400,
            }
        )
    )
    return folder


def add_results(run):
    results = {task: {f"{metric},none": 0.5} for task, metric in AVERAGED.items()} | {
        "wikitext": {"word_perplexity,none": 30}
    }
    shared = {"format_version": 1, "training_state": {"step": 400}, "partial": []}
    cell = {
        "length": 1024,
        "score": 0.5,
        "mean_tokens": 900,
        "beyond_context": False,
        "by_depth": [{"score": 0.5, "samples": 2}],
    }
    needles = {
        "settings": {"lengths": [1024]},
        "depth_edges": [0, 1],
        "tasks": {f"niah_single_{n}": [cell] for n in (1, 2, 3)},
    }
    (run / "eval.json").write_text(json.dumps(shared | {"results": results}))
    (run / "niah.json").write_text(json.dumps(shared | needles))
    return run
