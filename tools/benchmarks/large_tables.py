"""What very large n-gram tables cost: the step's time, and host memory from start-up to export.

python tools/benchmarks/large_tables.py --parameters 1e9
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from export_memory import EXPORT

from pretrain.bench.worker_group import started
from pretrain.config.load import config_arguments, load_config
from pretrain.model.spec.counts import count_parameters

PRESET, ORDERS = "ngram_tiny", "model.ngram_orders=[2,3]"


def step_seconds(sizes: list[int], steps: int) -> list[list[float]]:
    """The two trainers take turns, on the same random tokens. Each step includes its table update."""
    small, large = (load_config(PRESET, [ORDERS, f"model.ngram_rows={rows}"]) for rows in sizes)
    with started(small, 1) as first, started(large, 1) as second:
        turns = [[trainer.ask("step")["seconds"] for trainer in (first, second)] for _ in range(steps + 5)]
    return [list(own) for own in zip(*turns[5:], strict=True)]


def peak_of_ranks(command: list[str]) -> int:
    """The sum of the ranks' peaks, over their whole lives."""
    launcher, peaks = subprocess.Popen(command, stdout=sys.stderr), {}
    while launcher.poll() is None:
        for children in Path(f"/proc/{launcher.pid}/task").glob("*/children"):
            try:
                for rank in children.read_text().split():
                    peaks[rank] = 1024 * int(Path(f"/proc/{rank}/status").read_text().split("VmHWM:")[1].split()[0])
            except (OSError, IndexError):  # it has just ended
                continue
        time.sleep(0.05)
    if launcher.returncode:
        sys.exit(launcher.returncode)
    return sum(peaks.values())


def peaks(rows: int, data: Path, folder: Path) -> dict[str, int]:
    settings = [ORDERS, f"model.ngram_rows={rows}", f"data.path={data}", f"run_dir={folder / 'run'}", "train.steps=6"]
    settings += ["wandb.mode=disabled", "checkpoint.keep=1", "optimizer.warmup_steps=2"]
    train = [sys.executable, "-m", "pretrain", "train", *config_arguments(PRESET, settings)]
    found = {
        "start, train and save on one rank": peak_of_ranks([*train, "--ranks", "1", "--set", "train.stop_at_step=3"]),
        "resume at TP2, train and save": peak_of_ranks([*train, "--ranks", "2", "--set", "parallel.tensor=2"]),
    }
    export = [sys.executable, "-c", EXPORT, str(folder / "run"), "--out", str(folder / "export")]
    return found | {"export": 1024 * int(subprocess.run(export, check=True, stdout=subprocess.PIPE).stdout.split()[-1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=float, default=1e9, help="the disk needs 24 bytes for each")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()

    def table_parameters(rows: int) -> int:
        return count_parameters(load_config(PRESET, [ORDERS, f"model.ngram_rows={rows}"]).model.architecture).tables

    few = round(options.parameters / (table_parameters(2) - table_parameters(1)) / 100)
    sizes = [few, 100 * few]
    seconds, measured = step_seconds(sizes, options.steps), []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        prepare = [sys.executable, "-m", "pretrain", "prepare", *config_arguments(PRESET, [f"data.path={data}"])]
        subprocess.run(prepare, check=True, stdout=sys.stderr)
        for rows in sizes:
            with tempfile.TemporaryDirectory() as folder:
                measured.append(peaks(rows, data, Path(folder)))
    small, large = map(table_parameters, sizes)
    result = {
        "cores": len(os.sched_getaffinity(0)),
        "rows": sizes,
        "table_parameters": [small, large],
        "median_step_seconds": [statistics.median(own) for own in seconds],
        "median_ratio_of_neighbouring_steps": statistics.median(b / a for a, b in zip(*seconds, strict=True)),
        "peak_gib": {stage: [own[stage] / 2**30 for own in measured] for stage in measured[0]},
        "bytes_per_added_parameter": {
            key: (measured[1][key] - measured[0][key]) / (large - small) for key in measured[0]
        },
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
