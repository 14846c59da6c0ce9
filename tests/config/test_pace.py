import itertools

from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.pace import Pace

PHASES = st.dictionaries(st.integers(1, 300), st.integers(1, 40), max_size=5)


@given(st.integers(1, 40), PHASES, st.integers(0, 100), st.integers(1, 400))
def test_it_agrees_with_taking_one_step_after_another(size, phases, start, more):
    sizes = {0: size} | dict(sorted(phases.items()))
    pace, tokens = Pace(list(sizes), list(sizes.values())), start
    for steps in itertools.count(1):
        tokens += sizes[max(after for after in sizes if after <= tokens)]
        assert pace.tokens_after(steps, start) == tokens
        if tokens >= start + more:
            break
    assert pace.steps_until(start + more, start) == steps
