"""`make gpu-check`: tries the CUDA path within nine minutes, whatever fails, and leaves one short report."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from pretrain.bench.batches import on_random_corpus
from pretrain.common.files import text_bytes, write_json
from pretrain.common.ownership import Outputs
from pretrain.config.layout import layout_for
from pretrain.config.load import load_config, with_changes
from pretrain.config.schema import RunConfig
from pretrain.plan.estimate import Cluster, make_plan
from pretrain.plan.hardware import gpu_named, peak_flops, speeds_of
from pretrain.report.table import Table
from pretrain.runs.records import METRICS, read_records
from pretrain.runtime.launcher import die_with_parent
from pretrain.runtime.resources import host_memory_bytes

PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--numprocesses=4", "--dist=loadfile"]
PRETRAIN = [sys.executable, "-m", "pretrain"]
# The tests need DeepSpeed's CPUAdam. Its minute of building passes while the first part compiles.
BUILD_HOST_ADAM = [
    sys.executable,
    "-c",
    "from pretrain.runtime.toolchain import *; require_host_adam(); use_node_local_caches(); build_host_adam()",
]
# The first steps compile and touch fresh memory. The last one is profiled.
WARMUP_STEPS, STEPS = 3, 10
RECALL_TARGET = 0.9
LINES_OF_A_FAILURE, SECONDS_TO_END = 8, 5


class Part(NamedTuple):
    name: str
    # In seconds after the start, so that what one part does not use passes to the next.
    deadline: float
    command: list[object]


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    log: str


def for_this_node(config: RunConfig, ranks: int, scratch: Path) -> RunConfig:
    """Each rank gets the share of the batch that it would have among eight."""
    tensor = config.parallel.tensor if ranks % config.parallel.tensor == 0 else 1
    # A rank that holds wider layers takes fewer sequences at once.
    micro_batch_size = max(config.train.micro_batch_size * tensor // config.parallel.tensor, 1)
    sequences = max(config.train.global_batch_size // 8, micro_batch_size) * ranks
    changes = {
        "run_dir": scratch / "run",
        "parallel.tensor": tensor,
        "train": {"steps": STEPS, "global_batch_size": sequences, "micro_batch_size": micro_batch_size},
        "checkpoint.keep": 0,
        "wandb.mode": "disabled",
        "monitor.profile_steps": [STEPS],
    }
    return on_random_corpus(with_changes(config, changes), scratch / "data", STEPS)


def parts(config: Path, original: str, ranks: int, scratch: Path) -> list[Part]:
    """The most telling come first. Inference takes the `original` config, since the other's tokens are random."""
    on_ranks, out = ["--config", config, "--ranks", ranks], ["--out", scratch]
    llama = ["--lines", "llama_compiled", "--steps", 3]
    # In a small batch, launches take longer than reading the cache does. A large one's KV cache takes 36 GiB.
    has_room = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory > 70 * 2**30
    inference = ["--config", original, "--batches", 8, "--contexts", 2048, "--rounds", 2]
    recall = ["--config", original, "--batches", 24 if has_room else 8, "--contexts", 8192, "--prefills", 0]
    recall += ["--line", "MA-Recall static"]
    return [
        Part("train", 140, [*PRETRAIN, "train", *on_ranks]),
        Part("tests", 300, [*PYTEST, "--basetemp", scratch / "tests", Path(__file__).parents[1] / "tests" / "gpu"]),
        Part("doctor", 400, [*PRETRAIN, "doctor", *on_ranks, "--out", scratch / "doctor"]),
        Part("llama", 480, [*PRETRAIN, "bench", "train", *on_ranks, *llama, *out]),
        Part("recall", 510, [*PRETRAIN, "bench", "inference", *recall, "--out", scratch / "recall"]),
        Part("inference", 530, [*PRETRAIN, "bench", "inference", *inference, *out]),
    ]


def run(part: Part, start: float, log: Path) -> Result:
    began = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in part.command],
            env=os.environ | {"PRETRAIN_TEST_GPU": "1"},
            stdout=output,
            stderr=output,
            start_new_session=True,
            # A shell's background jobs inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        verdict = "FAILED" if process.wait(start + part.deadline - began) else "ok"
    except subprocess.TimeoutExpired:
        verdict = "OUT OF TIME"
        # pytest then prints the failures so far, and Python where it was.
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_END)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return Result(part.name, verdict, time.monotonic() - began, log.read_text(errors="replace"))


def steps_table(config: RunConfig, cluster: Cluster, scratch: Path) -> Table:
    """It has a line for whatever has been measured so far."""
    rows, llama = [], scratch / "train.json"

    def add(name: str, seconds: float, mfu: float | None, device_bytes: float) -> None:
        speed = config.tokens_per_step / seconds / cluster.gpus
        rows.append(
            [name, f"{seconds:.3f}", f"{speed:,.0f}", f"{mfu:.1%}" if mfu else "–", f"{device_bytes / 2**30:.1f}"]
        )

    records = read_records(config.run_path / METRICS).sound
    if timed := records[WARMUP_STEPS : STEPS - 1]:
        middle = sorted(timed, key=lambda record: record["tokens_per_second"])[len(timed) // 2]
        add(
            "measured", config.tokens_per_step / middle["tokens_per_second"], middle["mfu"], middle["peak_device_bytes"]
        )
    for file in (None, *(scratch / "doctor").glob("[!.]*.json")):
        name = "this node's" if file else "assumed"
        plan = make_plan(config, cluster, speeds_of(cluster.kind, file))
        if step := plan["prediction"]:
            add(f"predicted from {name} speeds", step["seconds"], step["mfu"], plan["memory"]["device_bytes_per_rank"])
    if llama.exists():
        (result,) = json.loads(llama.read_text())["runs"]
        line, peak = result["lines"]["llama_compiled"], peak_flops(config, result["machine"]["device"])
        mfu = peak and line["flops_per_second"] / cluster.gpus / peak
        add("compiled Llama, measured", line["seconds"]["median"], mfu, line["peak_device_bytes"] / cluster.gpus)
    notes = [f"{layout_for(config, cluster.gpus)}."]
    if timed:
        phases = (f"{name} {seconds:.3f}" for name, seconds in middle["seconds"].items())
        notes.append(f"Measured seconds by phase: {', '.join(phases)}.")
    return Table(["step", "seconds", "tokens/s a rank", "MFU", "device GiB"], rows, notes)


def report(title: str, steps: Table, results: list[Result]) -> str:
    verdicts = [[result.name, result.verdict, f"{result.seconds:.0f}"] for result in results]
    sections = [title, steps.as_text(), Table(["part", "result", "seconds"], verdicts).as_text()]
    sections += re.findall("Attention uses .*", "".join(result.log for result in results))[:1]
    for result in results:
        if result.name == "recall" and result.verdict == "ok":
            table = result.log[result.log.rindex("\nbatch ") :].strip()
            sections.append(f"{table}\nThe target for MA-Recall static is {RECALL_TARGET}×.")
        if result.verdict != "ok":
            sections.append(
                "\n".join([f"The end of {result.name}.log:", *result.log.splitlines()[-LINES_OF_A_FAILURE:]])
            )
    return "\n\n".join(sections) + "\n"


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="ma_2048_20B")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--only", nargs="+", metavar="PART", help="train, tests, doctor, llama, recall or inference")
    parser.add_argument("--cpu", action="store_true", help="Try this script itself without a GPU.")
    options = parser.parse_args()
    if not (options.cpu or torch.cuda.is_available()):
        sys.exit("gpu-check needs a GPU that torch can use.")
    ranks, device = (1, "CPU") if options.cpu else (torch.cuda.device_count(), torch.cuda.get_device_name())
    kind = "cpu" if options.cpu else gpu_named(device) or "H800"
    cluster = Cluster(ranks, kind, ranks, host_memory_bytes() / 2**30)
    title = f"{options.config} on {ranks} × {device}, planned as {kind}, with torch {torch.__version__}"

    outputs = Outputs(options.out, "gpu-check", ["report.txt"])
    options.out.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=options.out)).absolute()
    config, results = for_this_node(load_config(options.config), ranks, scratch), []
    write_json(scratch / "config.json", config.model_dump())
    every_part = parts(scratch / "config.json", options.config, ranks, scratch)
    chosen = [part for part in every_part if part.name in (options.only or [part.name])]
    if not chosen:
        parser.error("--only names no part")
    if any(part.name == "tests" for part in chosen) and not options.cpu:
        subprocess.Popen(BUILD_HOST_ADAM, preexec_fn=die_with_parent(), stdout=subprocess.DEVNULL)
    for part in chosen:
        results.append(run(part, start, scratch / f"{part.name}.log"))
        print(f"{part.name}: {results[-1].verdict}", file=sys.stderr, flush=True)
        text = report(title, steps_table(config, cluster, scratch), results) + f"\nThe logs are in {scratch}\n"
        outputs.publish({"report.txt": text_bytes(text)})
    print(text, end="")
    sys.exit(any(result.verdict != "ok" for result in results))


if __name__ == "__main__":
    main()
