"""A step with experts, against a dense model with the same active weights and against transformers' Qwen3-MoE.

python tools/benchmarks/experts.py --config std_bench_cpu
"""

import argparse
import json
import statistics
from contextlib import ExitStack

from pretrain.bench.worker_group import started
from pretrain.config.load import load_config, with_changes

WARMUP_STEPS = 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="std_bench_cpu", help="a dense Standard model, which gets Qwen3's QK-norm")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--per-token", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    dense = load_config(options.config, ["model.qk_norm=true", *options.set])
    size = dense.model.intermediate_size // options.per_token
    experts = {"num_experts": options.experts, "experts_per_token": options.per_token, "expert_size": size}
    sparse = with_changes(dense, {"model": experts})
    lines = {
        "experts": (sparse, "as_configured"),
        "dense": (dense, "as_configured"),
        "qwen3_moe": (sparse, "llama_eager"),
        "qwen3_moe, compiled": (sparse, "llama_compiled"),
    }
    with ExitStack() as stack:
        trainers = [stack.enter_context(started(config, options.ranks, line)) for config, line in lines.values()]
        turns = [[own.ask("step")["seconds"] for own in trainers] for _ in range(WARMUP_STEPS + options.steps)]
    result = {
        name: {
            "median_seconds": statistics.median(turn[number] for turn in turns[WARMUP_STEPS:]),
            "experts_over_this": sorted(round(turn[0] / turn[number], 3) for turn in turns[WARMUP_STEPS:]),
        }
        for number, name in enumerate(lines)
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
