"""`bench train`: our trainer against stock DeepSpeed, with the same shape, batch and cores."""

import logging
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from pretrain.bench.llama_twin import has_llama_twin, require_llama_twin, with_tables, without_tables
from pretrain.bench.timing import machine, summary
from pretrain.bench.worker_group import WorkerFailed, WorkerGroup
from pretrain.common.errors import UserError
from pretrain.common.files import write_json
from pretrain.config.layout import layout_for
from pretrain.config.schema import RunConfig
from pretrain.plan.flops import flops_per_token
from pretrain.report.table import Table
from pretrain.runtime import toolchain
from pretrain.runtime.resources import local_gpus

log = logging.getLogger(__name__)

LINES = {
    "ma": "our MA",
    "standard": "our Standard",
    "llama_eager": "Llama, ZeRO-1",
    "llama_compiled": "Llama, ZeRO-1, compiled",
    "stock_ma": "Llama with MA, ZeRO-3 offload",
}
OUR_LINES = ("ma", "standard")


def bench_train(config: RunConfig, ranks: int, lines: Sequence[str] | None, steps: int, warmup: int) -> dict[str, Any]:
    lines = lines or list(LINES if has_llama_twin(config.model.architecture) else OUR_LINES)
    if set(lines) - set(OUR_LINES):
        require_llama_twin(config.model.architecture)
    layout = layout_for(config, ranks)
    if config.train.global_batch_size % (ranks * layout.micro_batch_size // layout.tensor):
        raise UserError(
            f"The batch must divide into whole micro-batches on {ranks} ranks, so that all trainers do the same work."
        )
    toolchain.require_compiler(with_tables(config))
    if "stock_ma" in lines:
        toolchain.require_host_adam("To go on without it, leave stock_ma out of --lines.")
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
                        # The trainers take turns to go first, so that none always follows the same work.
                        first = turn % len(together)
                        for line in together[first:] + together[:first]:
                            taken[line].append(_step(groups[line]))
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
        "is_plain_ma": has_llama_twin(config.model.architecture),
        "interleaved": len(rounds) == 1,
        "peak_flops": max(peaks),
        "lines": measured,
    }


def _step(trainer: WorkerGroup) -> dict[str, Any]:
    try:
        return trainer.ask("step")
    except WorkerFailed as failure:
        raise UserError(f"{failure}\nUse --lines to leave this trainer out.") from failure


def _line(config: RunConfig, line: str, taken: list[dict[str, Any]], warmup: int) -> dict[str, Any]:
    timed = taken[warmup:]
    seconds = summary([step["seconds"] for step in timed])
    speed = config.tokens_per_step / seconds["median"]
    model = with_tables(config) if line in ("ma", "stock_ma") else without_tables(config)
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
            LINES[name] if result["is_plain_ma"] or name != "ma" else "our model with tables",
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
        "MA's speedup" if result["is_plain_ma"] else "speedup with tables",
        "of peak",
        *sizes.values(),
    ]
    notes = [f"The measured matmul peak is {result['peak_flops'] / 1e9:,.0f} GFLOP/s. Sizes are sums over the ranks."]
    return Table(
        header,
        rows,
        notes + (["This run has no GPU, so nothing is copied between host and device."] if not on_gpu else []),
    )
