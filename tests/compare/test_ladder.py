"""The fit, on made-up curves whose multiplier is known."""

import numpy as np
import pytest

from pretrain.common.errors import UserError
from pretrain.compare.ladder import Outcome, PowerLaw, frontier, multiplier, shared_loss

COSTS = 1e17 * 3.0 ** np.arange(6)


def law(cost, exponent=0.15):
    return 1.7 + 2 * (cost / 1e17) ** -exponent


def ladder(speed=1.0, seeds=1, costs=COSTS, exponent=0.15, noise=0.0, luck=0.0, rng=None):
    """`noise` is each run's own, and `luck` is shared by a seed's runs."""
    rng = rng or np.random.default_rng(0)
    return [
        Outcome(rung, seed, cost, law(cost * speed, exponent) + offset + rng.normal(0, noise))
        for seed, offset in enumerate(rng.normal(0, luck, seeds))
        for rung, cost in enumerate(costs)
    ]


def compared(baseline, candidate):
    return multiplier(baseline, candidate, shared_loss(baseline, candidate))


@pytest.mark.parametrize("speed", [0.8, 1.0, 1.3, 4.0])
@pytest.mark.parametrize("rungs", [3, 6])
def test_an_exact_law_gives_its_multiplier(speed, rungs):
    assert compared(ladder(costs=COSTS[:rungs]), ladder(speed, costs=1.1 * COSTS[:rungs])).ratio == pytest.approx(
        speed, 1e-5
    )
    assert PowerLaw(ladder(speed, costs=COSTS[:rungs])).exponent == pytest.approx(0.15, 1e-4)


def test_each_variant_has_its_own_exponent():
    assert compared(ladder(), ladder(exponent=0.2)).ratio == pytest.approx(243 ** (1 - 0.15 / 0.2), 1e-5)


@pytest.mark.parametrize(("seeds", "luck"), [(1, 0), (3, 0), (3, 0.01)])
def test_the_interval_covers_the_answer_about_95_times_in_100(seeds, luck):
    options = {"seeds": seeds, "noise": 0.005, "luck": luck, "rng": np.random.default_rng(1)}
    found = [compared(ladder(**options), ladder(1.3, **options)) for _ in range(300)]
    assert 0.92 < np.mean([low < 1.3 < high for _, low, high in found]) < 0.99
    assert np.median([ratio for ratio, _, _ in found]) == pytest.approx(1.3, 0.02)


@pytest.mark.parametrize("rungs", [2, 3])
def test_an_exact_fit_of_one_seed_claims_no_interval(rungs):
    assert compared(ladder(costs=COSTS[:rungs]), ladder(1.2, costs=COSTS[:rungs]))[1:] == (None, None)


def test_a_rung_that_a_cheaper_one_beats_is_not_fitted():
    undertrained = Outcome("large", 0, 2 * COSTS[2], law(COSTS[1]))
    assert frontier([*ladder(), undertrained]) == frontier(ladder())
    assert compared([*ladder(), undertrained], ladder(1.3)).ratio == pytest.approx(1.3, 1e-5)


def test_nothing_is_extrapolated():
    with pytest.raises(UserError, match="do not overlap"):
        compared(ladder(), ladder(1000))
    with pytest.raises(UserError, match="two finished rungs"):
        compared(ladder(costs=COSTS[:1]), ladder())
