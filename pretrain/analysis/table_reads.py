"""How much of the tables a step reads, calculated."""

from pretrain.config.layout import Layout
from pretrain.config.schema import RunConfig
from pretrain.model.table_sets import TableSet


def distinct_ids(config: RunConfig, tokens: int) -> int:
    """Heaps' law, fitted to English books (3,100 IDs in 16K tokens, 6,900 in 64K), with a margin for web text."""
    return min(round(1.5 * 3100 * (tokens / 16384) ** 0.58), tokens, config.model.vocab_size)


def distinct_rows(config: RunConfig, tables: TableSet, tokens: int) -> int:
    """Of one table. For n-grams it is an upper bound, as if none came twice."""
    if tables.is_hashed:
        return min(tokens * len(tables.index.read_orders), tables.index.num_rows)
    return distinct_ids(config, tokens)


def rank_tokens(config: RunConfig, layout: Layout) -> int:
    return layout.accumulation * layout.micro_batch_size * config.data.seq_len


def step_rows(config: RunConfig, layout: Layout) -> int:
    return distinct_ids(config, rank_tokens(config, layout))


def fetched_values(config: RunConfig, layout: Layout, tables: TableSet) -> int:
    """How many values of these tables one rank fetches in a step."""
    rows = distinct_rows(config, tables, rank_tokens(config, layout))
    return rows * len(tables.module_names) * tables.width // tables.row_slices(layout.tensor)


def owned_values(config: RunConfig, layout: Layout, tokens: int) -> float:
    """How many of one rank's table values are read by that many tokens, over all ranks."""
    sets = config.model.architecture.table_sets
    return sum(distinct_rows(config, own, tokens) * len(own.module_names) * own.width for own in sets) / layout.ranks


def values_per_token(config: RunConfig, layout: Layout, tables: TableSet) -> int:
    """How many values of these tables one rank's layers read for each token."""
    return len(tables.layers) * len(tables.index.read_orders) * tables.width // tables.row_slices(layout.tensor)
