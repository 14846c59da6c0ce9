"""The figures that the paper reports (arXiv 2609.28399), by the preset that stands for each. None is ours."""

from typing import NamedTuple

from pretrain.config.load import load_config
from pretrain.config.schema import RunConfig


class Reported(NamedTuple):
    average: float
    wikitext: float | None = None
    lambada: float | None = None


REPORTED = {
    "std_1024_mha_10B": Reported(40.68, wikitext=31.55),
    "ma_1024_mha_10B": Reported(41.39, wikitext=28.64),
    "std_1024_gqa_10B": Reported(40.90, lambada=50.46),
    "ma_1024_gqa_10B": Reported(41.51, lambada=43.68),
    "std_1024_mqa_10B": Reported(41.11, 31.84, 50.38),
    # The main table's average. The ablation table, whose perplexities these are, has 41.38.
    "ma_1024_mqa_10B": Reported(41.34, 29.82, 45.93),
    "std_1024_gated_10B": Reported(41.40),
    "ma_1024_gated_10B": Reported(42.88),
    "std_2048_20B": Reported(49.06, 21.52, 18.59),
    "ma_2048_20B": Reported(50.22, 20.79, 18.15),
    "memory_only": Reported(40.34, 32.94, 58.36),
    "lerp_projection": Reported(40.99, 31.12, 47.87),
    "projection_plus_memory": Reported(41.28, 29.89, 45.68),
    "memory_in_hidden": Reported(41.14, 30.68, 50.22),
    "memory_in_query": Reported(40.55, 33.17, 59.69),
    "memory_in_key": Reported(40.35, 32.63, 58.23),
    "memory_in_output": Reported(39.83, 34.47, 71.83),
    "no_memory_norm": Reported(40.85, 32.60, 54.46),
    "rotated_key": Reported(40.61, 30.79, 51.38),
    "std_attnres": Reported(41.00, 29.77, 39.59),
    "ma_attnres": Reported(41.46, 28.88, 38.37),
}
# The paper gives one ratio for each hidden size, at a loss that it does not state.
TOKEN_EFFICIENCY = {"ma_1024_mha_10B": 1.42, "ma_2048_20B": 1.16}
# niah_single_1, 2 and 3 by length. The paper does not say which pair of models these are.
NIAH = {
    "Standard": {1024: (99.8, 85.6, 62.4), 2048: (84.4, 91.4, 70.4), 4096: (41.4, 23.2, 13.0)},
    "MA": {1024: (100.0, 94.0, 98.2), 2048: (99.4, 100.0, 91.0), 4096: (51.0, 45.4, 29.4)},
}


def matching_preset(config: RunConfig) -> str | None:
    """The paper's run with this model, budget, batch and optimizer."""

    def recipe(run: RunConfig) -> tuple[object, ...]:
        return run.model.architecture, run.total_steps, run.tokens_per_step, run.data.seq_len, run.optimizer

    return next((name for name in REPORTED if recipe(load_config(name)) == recipe(config)), None)
