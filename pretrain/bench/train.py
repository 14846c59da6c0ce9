"""`bench train`: our trainer against stock DeepSpeed, with the same shape, batch and cores."""

import json
import logging
import os
import selectors
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from pretrain.analysis.flops import flops_per_token
from pretrain.analysis.table import Table
from pretrain.bench.timing import machine, summary
from pretrain.config.layout import layout_for
from pretrain.config.load import with_overrides
from pretrain.config.schema import RunConfig
from pretrain.errors import UserError
from pretrain.files import write_json
from pretrain.runtime import toolchain
from pretrain.runtime.launcher import package_environment
from pretrain.runtime.rank_info import rank_environment
from pretrain.runtime.resources import local_gpus

log = logging.getLogger(__name__)

LINES = {
    "ma": "our MA",
    "standard": "our Standard",
    "llama_eager": "Llama, ZeRO-1",
    "llama_compiled": "Llama, ZeRO-1, compiled",
    "stock_ma": "Llama with MA, ZeRO-3 offload",
}


class WorkerGroup:
    """One line's ranks, in processes of their own so that each line has its own peak memory."""

    def __init__(self, line: str, ranks: int, folder: Path) -> None:
        self._line, self._log = line, folder / f"{line}.log"
        command = [sys.executable, "-P", "-m", "pretrain.bench.worker", line, str(folder)]
        shared = rank_environment(ranks) | dict(os.environ) | package_environment() | {"WORLD_SIZE": str(ranks)}
        self._processes, self._answers = [], []
        for rank in range(ranks):
            # A pipe of its own for answers, since DeepSpeed logs to standard output.
            ours, theirs = os.pipe()
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with self._log.open("a") as output:
                streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "bufsize": 0}
                self._processes.append(
                    subprocess.Popen([*command, str(theirs)], env=environment, pass_fds=[theirs], **streams)
                )
            os.close(theirs)
            self._answers.append(os.fdopen(ours, "rb", buffering=0))

    def ask(self, request: str) -> dict[str, Any]:
        answers: dict[int, Any] = {}
        with selectors.DefaultSelector() as selector:
            for rank, process in enumerate(self._processes):
                assert process.stdin
                with suppress(BrokenPipeError):  # its closed answers report it
                    process.stdin.write(f"{request}\n".encode())
                selector.register(self._answers[rank], selectors.EVENT_READ, rank)
            while len(answers) < len(self._processes):
                for key, _ in selector.select():
                    if not (answer := self._answers[key.data].readline()):
                        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-20:])
                        raise UserError(f"The trainer {self._line} failed. Use --lines to leave it out.\n{tail}")
                    answers[key.data] = json.loads(answer)
        return dict(answers[0])

    def close(self) -> None:
        for process, answers in zip(self._processes, self._answers, strict=True):
            process.kill()
            process.wait()
            answers.close()


def bench_train(config: RunConfig, ranks: int, lines: Sequence[str], steps: int, warmup: int) -> dict[str, Any]:
    layout = layout_for(config, ranks)
    if config.train.global_batch_size % (ranks * layout.micro_batch_size // layout.tensor):
        raise UserError(
            f"The batch must divide into whole micro-batches on {ranks} ranks, so that all trainers do the same work."
        )
    toolchain.require_compiler(with_overrides(config, ["model.attention=memory", "parallel.offload_tables=true"]))
    toolchain.use_node_local_caches()
    # A GPU has no room for all lines at once.
    rounds = [[line] for line in lines] if local_gpus() else [list(lines)]
    measured: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_json(Path(scratch, "config.json"), config.model_dump())
        with closing(WorkerGroup("peak", ranks, Path(scratch))) as products:
            device = products.ask("multiply")["device"]
            peaks = []
            for together in rounds:
                with ExitStack() as stack:
                    groups = {
                        line: stack.enter_context(closing(WorkerGroup(line, ranks, Path(scratch)))) for line in together
                    }
                    taken: dict[str, list[dict[str, Any]]] = {line: [] for line in together}
                    for turn in range(warmup + steps):
                        log.info("%d ranks, step %d of %d: %s", ranks, turn + 1, warmup + steps, ", ".join(together))
                        for line, group in groups.items():
                            taken[line].append(group.ask("step"))
                        peaks.append(products.ask("multiply")["flops"])
                    measured |= {
                        line: _line(config, line, taken[line], warmup) | groups[line].ask("count") for line in together
                    }
    for result in measured.values():
        result["share_of_peak"] = result["flops_per_second"] / max(peaks)
        result["ma_over_this"] = (
            measured["ma"]["tokens_per_second"] / result["tokens_per_second"] if "ma" in measured else None
        )
    return {
        "machine": machine(device),
        "ranks": ranks,
        "interleaved": len(rounds) == 1,
        "peak_flops": max(peaks),
        "lines": measured,
    }


def _line(config: RunConfig, line: str, taken: list[dict[str, Any]], warmup: int) -> dict[str, Any]:
    timed = taken[warmup:]
    seconds = summary([step["seconds"] for step in timed])
    speed = config.tokens_per_step / seconds["median"]
    model = with_overrides(config, [f"model.attention={'memory' if line in ('ma', 'stock_ma') else 'standard'}"])
    return {
        "seconds": seconds,
        "first_step_seconds": taken[0]["seconds"],
        "phase_seconds": {
            name: statistics.median(step["phases"][name] for step in timed) for name in timed[0]["phases"]
        },
        "losses": [step["loss"] for step in taken],
        "tokens_per_second": speed,
        "flops_per_second": speed * flops_per_token(model),
    }


def train_table(result: dict[str, Any]) -> Table:
    on_gpu = result["machine"]["device"] != "CPU"
    sizes = {"peak_host_bytes": "host MiB", "collective_bytes": "sent MiB", "table_collective_bytes": "of which tables"}
    sizes |= {"peak_device_bytes": "device MiB", "host_device_bytes": "host↔device MiB"} if on_gpu else {}
    rows = [
        [
            LINES[name],
            f"{line['tokens_per_second']:,.0f}",
            f"{line['seconds']['spread']:.1%}",
            f"{line['ma_over_this']:.2f}×" if line["ma_over_this"] else "–",
            f"{line['share_of_peak']:.0%}",
            *("–" if key.startswith("table") and name != "ma" else f"{line[key] / 2**20:,.1f}" for key in sizes),
        ]
        for name, line in result["lines"].items()
    ]
    header = [
        f"{result['ranks']} × {result['machine']['device']}",
        "tokens/s",
        "spread",
        "MA's speedup",
        "of peak",
        *sizes.values(),
    ]
    notes = [f"The measured matmul peak is {result['peak_flops'] / 1e9:,.0f} GFLOP/s. Sizes are sums over the ranks."]
    return Table(
        header, rows, notes + ["This run has no GPU, so nothing is copied between host and device."] * (not on_gpu)
    )
