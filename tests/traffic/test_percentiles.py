import numpy as np
import pytest

from firstword.records.percentiles import Distribution, Estimate, percentile


def test_the_median_of_a_hundred_has_the_textbook_interval():
    assert Distribution.of(range(1, 101)).percentiles["p50"] == Estimate(50, 40, 61)


@pytest.mark.parametrize(("share", "least"), [(0.5, 6), (0.9, 36), (0.95, 72), (0.99, 368)])
def test_a_percentile_is_marked_until_there_are_samples_enough_to_bound_it(share, least):
    assert percentile(np.arange(least - 1.0), share).too_few
    assert not percentile(np.arange(float(least)), share).too_few


@pytest.mark.parametrize("count", [100, 3000])
def test_intervals_hold_the_true_percentile_nineteen_times_in_twenty(count):
    rng, truth = np.random.default_rng(0), -np.log(0.1)
    found = (percentile(np.sort(rng.exponential(size=count)), 0.9) for _ in range(500))
    assert 0.93 <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.99
