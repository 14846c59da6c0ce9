"""The time of a training step for several configs, which take turns so that a noisy machine slows them alike.

python tools/benchmarks/step_times.py runs/ngrams/{standard,ma,ngram_ma,engram,ple}-*-2048000tokens-*-seed1
"""

import argparse
import json
import statistics
from contextlib import ExitStack

from pretrain.bench.worker_group import started
from pretrain.config.load import load_config

WARMUP_STEPS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", help="files, presets or runs; ratios are to the first")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    with ExitStack() as stack:
        trainers = [stack.enter_context(started(load_config(name), options.ranks)) for name in options.configs]
        turns = [[own.ask("step")["seconds"] for own in trainers] for _ in range(WARMUP_STEPS + options.steps)]
    turns, result = turns[WARMUP_STEPS:], {}
    for number, name in enumerate(options.configs):
        ratios = [turn[number] / turn[0] for turn in turns]
        result[name] = {
            "median_seconds": statistics.median(turn[number] for turn in turns),
            "ratio_of_totals": sum(turn[number] for turn in turns) / sum(turn[0] for turn in turns),
            "quartiles_of_ratios": statistics.quantiles(ratios),
        }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
