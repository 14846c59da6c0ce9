"""How much of the tables a step reads, calculated."""

import functools

import numpy as np

from pretrain.config.layout import Layout, micro_batch_tokens, shard_shifts
from pretrain.config.schema import RunConfig
from pretrain.model.spec.tables import TableSet

# How fast a token's frequency falls with its ID. A tokenizer's IDs are only roughly in order of frequency.
ID_SKEW = 1.0
# By order, Heaps' law for FineWeb's n-grams: how many are distinct in 16K tokens, and the exponent.
DISTINCT_NGRAMS = {2: (10_700, 0.88), 3: (14_300, 0.96)}


def distinct_ids(config: RunConfig, tokens: int) -> int:
    """Heaps' law, fitted to English books (3,100 IDs in 16K tokens, 6,900 in 64K), with a margin for web text."""
    return min(round(1.5 * 3100 * (tokens / 16384) ** 0.58), tokens, config.model.vocab_size)


def distinct_rows(config: RunConfig, tables: TableSet, tokens: int) -> int:
    """Of one table. Collisions are ignored, and so are repeats of more than three tokens."""
    if tables.is_hashed:
        laws = [DISTINCT_NGRAMS.get(order, (16384, 1)) for order in tables.index.read_orders]
        ngrams = sum(min(round(count * (tokens / 16384) ** exponent), tokens) for count, exponent in laws)
        return min(ngrams, tables.index.num_rows)
    return distinct_ids(config, tokens)


def rank_tokens(config: RunConfig, layout: Layout) -> int:
    return layout.accumulation * micro_batch_tokens(config, layout)


def step_rows(config: RunConfig, layout: Layout) -> int:
    return distinct_ids(config, rank_tokens(config, layout))


def fetched_values(config: RunConfig, layout: Layout, tables: TableSet) -> int:
    """How many values of these tables one rank fetches in a step."""
    rows = distinct_rows(config, tables, rank_tokens(config, layout))
    return rows * len(tables.module_names) * tables.width // tables.row_slices(layout.tensor)


def owned_values(config: RunConfig, layout: Layout, tokens: int) -> float:
    """How many of one rank's table values are read by that many tokens, over all ranks."""
    sets = config.model.architecture.table_sets
    return (
        sum(distinct_rows(config, tables, tokens) * len(tables.module_names) * tables.width for tables in sets)
        / layout.ranks
    )


def busiest_owner(tables: TableSet, layout: Layout, tokens: int, groups: int = 1) -> float:
    """Of the rows that so many tokens read in one of that many groups, the busiest rank's over the mean rank's."""
    if tables.is_hashed:
        return 1.0
    return _busiest_owner(tables.index.num_rows, len(tables.module_names), layout.ranks, tokens, groups)


@functools.cache
def _busiest_owner(rows: int, tables: int, ranks: int, tokens: int, groups: int) -> float:
    """Low IDs are the frequent ones, so a table's first shards are read most."""
    chances = np.arange(1, rows + 1) ** -ID_SKEW
    is_read = -np.expm1(-tokens * chances / chances.sum())
    by_shard = np.array([shard.sum() for shard in np.array_split(is_read, ranks)])
    by_rank = np.sum([np.roll(by_shard, -shift) for shift in shard_shifts(tables, ranks)[: tables // groups]], axis=0)
    return float(by_rank.max() / by_rank.mean())


def values_per_token(config: RunConfig, layout: Layout, tables: TableSet) -> int:
    """How many values of these tables one rank's layers read for each token."""
    return len(tables.layers) * len(tables.index.read_orders) * tables.width // tables.row_slices(layout.tensor)
