from hypothesis import given
from hypothesis import strategies as st

from pretrain.data.place import merged, next_batch, previous_batch

RANGES = st.lists(st.lists(st.integers(1, 30), min_size=2, max_size=2).map(sorted), max_size=5)


def members(ranges):
    return {batch for first, last in ranges for batch in range(first, last + 1)}


@given(RANGES, st.integers(1, 30))
def test_ranges_are_the_sets_that_they_spell(ranges, batch):
    kept = set(range(40)) - members(ranges)
    assert next_batch(batch, ranges) == min(other for other in kept if other > batch)
    assert previous_batch(batch, ranges) == max(other for other in kept if other < batch)
    assert merged(ranges, batch) == merged([[one, one] for one in members(ranges) if one <= batch])
    assert members(merged(ranges)) == members(ranges)
