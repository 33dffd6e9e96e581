import pytest

from firstword.tools.bench.capacity import CapacitySearch


def searched(limit):
    search, tried = CapacitySearch(first_rate=1, max_rate=100), []
    while rate := search.next_rate():
        tried.append(rate)
        search.learn(rate, passed=rate <= limit)
    assert sum(tried) <= sum(search.costliest_rates())
    assert len(tried) <= len(search.costliest_rates())
    return search


@pytest.mark.parametrize("limit", [0.07, 0.9, 1, 13, 99])
def test_the_search_closes_to_within_a_tenth(limit):
    search = searched(limit)
    assert search.passed_rate <= limit < search.failed_rate <= 1.1 * search.passed_rate


def test_the_search_ends_at_either_edge():
    assert searched(0).passed_rate is None
    assert (searched(1e9).passed_rate, searched(1e9).failed_rate) == (100, None)


def test_a_step_that_the_tester_spoiled_is_not_held_against_the_server():
    search = CapacitySearch(first_rate=1, max_rate=100)
    search.learn(1, passed=False, tester_limited=True)
    assert (search.failed_rate, search.next_rate()) == (None, None)
