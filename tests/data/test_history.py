import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.data.history import Reading, continued_epochs
from pretrain.data.order import Order

TOKENS = 401


def targets(sequences, length):
    return [token for sequence in sequences.tolist() for token in range(sequence * length, (sequence + 1) * length)]


@given(st.lists(st.tuples(st.sampled_from([2, 3, 4, 8]), st.integers(1, 120)), min_size=1, max_size=5))
def test_no_token_repeats_until_no_unread_sequence_is_left(stretches):
    reading, seen = Reading(shuffle_key="1/0"), set()
    for length, draws in stretches:
        for sequence in continued_epochs(reading, TOKENS, length).at(np.arange(draws)):
            if all(seen & set(range(start, start + length)) for start in range(0, TOKENS - length, length)):
                seen = set()
            own = set(targets(sequence[None], length))
            assert not own & seen and max(own) < TOKENS - 1
            seen |= own
        reading = reading.extended(length, draws)


def test_the_same_length_goes_on_in_the_same_order():
    whole = Order([100], [1], 7).at(np.arange(350))[1]
    reading = Reading(shuffle_key="7/0").extended(4, 30).extended(4, 100)
    assert continued_epochs(reading, TOKENS, 4).at(np.arange(220)).tolist() == whole[130:].tolist()
