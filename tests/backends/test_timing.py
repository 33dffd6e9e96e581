from types import SimpleNamespace

import pytest

from firstword.serving.backends import timing
from firstword.serving.scheduling.step import NO_PAGE, WindowPool


def page_tables(pages, window=None, **options):
    backend = SimpleNamespace(
        pages=pages, page_tokens=16, window=window, vocabulary_size=9, run=lambda step: step
    )
    step = timing.synthetic_step(backend, 40, 10, sequences=2, **options)()
    return [segment.window_pages if window else segment.pages for segment in step.segments]


def test_sequences_have_their_own_pages_as_far_as_the_pool_allows():
    assert page_tables(6) == [[0, 1, 2, 3], [4, 5, 0, 1]]


def test_a_scratch_step_writes_only_to_the_first_page():
    assert page_tables(99, scratch_pages=99) == [[0, 1, 0, 0], [4, 5, 0, 0]]
    assert page_tables(99, scratch_pages=1) == [[0] * 4] * 2


def test_window_pages_cover_what_the_step_sees_and_stay_in_their_pool():
    window = WindowPool(tokens=10, pages=5, page_bytes=1)  # Position 40 sees back to 31.
    assert page_tables(99, window) == [[NO_PAGE, 0, 1, 2], [NO_PAGE, 3, 4, 0]]
    assert page_tables(99, window, scratch_pages=99) == [[NO_PAGE, 0, 0, 0], [NO_PAGE, 3, 0, 0]]


@pytest.mark.parametrize(("least_s", "rounds"), [(0, 2), (12, 3), (1000, 5)])
def test_actions_alternate_for_the_time_asked_after_one_warm_up(monkeypatch, least_s, rounds):
    spent_s = []
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(spent_s))
    actions = {"short": lambda: spent_s.append(1), "long": lambda: spent_s.append(2)}
    times_s = timing.time_interleaved(actions, least_s, least_rounds=2, most_rounds=5)
    assert spent_s == [1, 2] * (rounds + 1)
    assert (list(times_s["short"]), list(times_s["long"])) == ([1] * rounds, [2] * rounds)
