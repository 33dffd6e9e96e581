"""A seeded request gives bit-identical tokens and logprobs, however it was scheduled."""

import pytest

from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.step import Paused

PROMPT = "".join(
    f"Day {day}: the river rose by {day * 7 % 11} centimetres. " for day in range(1, 19)
)
SAMPLING = Sampling(temperature=0.9, top_p=0.95, seed=0, frequency_penalty=0.1, top_logprobs=3)
OPTIONS = {"sampling": SAMPLING, "ignore_eos": True}
LENGTH = 40


@pytest.fixture(scope="module")
def expected(plain):
    reply = plain.ask(PROMPT, LENGTH, **OPTIONS)
    assert reply.summary.prompt_tokens < 256 < reply.summary.prompt_tokens + LENGTH  # Two spans.
    return reply.samples


@pytest.mark.parametrize(("threads", "chunk"), [(1, 512), (3, 7), (2, 33)])
def test_at_any_chunk_size_and_thread_count(engine, expected, threads, chunk):
    running = engine(threads=threads, max_num_batched_tokens=chunk)
    assert running.ask(PROMPT, LENGTH, **OPTIONS).samples == expected


def test_cached_in_part_or_whole(engine, expected):
    running = engine()
    running.ask(PROMPT[:301] + "?", 1)
    partly, wholly = (running.ask(PROMPT, LENGTH, **OPTIONS) for _ in range(2))
    assert 0 < partly.summary.cached_tokens < wholly.summary.cached_tokens
    assert partly.samples == wholly.samples == expected


def test_in_a_crowd_and_preempted(engine, expected):
    running = engine(cache_bytes=46 * 10**5)
    crowd = [running.start(f"{n} green bottles", 110, ignore_eos=True).next() for n in range(3)]
    ours = running.start(PROMPT, LENGTH, **OPTIONS).finish()
    for other in crowd:
        other.finish()
    assert not ours.task.page_table.counts_as_reuse, "it was not preempted"
    assert ours.samples == expected


def test_paused_between_layers_by_arrivals(engine, expected, monkeypatch):
    running, others, pauses = engine(step_s=0.01), [], []
    run = running.runtime.backend.run

    def run_as_another_arrives(step):
        if step.pausable and len(others) < 3:
            others.append(running.start(f"{len(others)} green bottles", 2))
        if isinstance(result := run(step), Paused):
            pauses.append(result)
        return result

    monkeypatch.setattr(running.runtime.backend, "run", run_as_another_arrives)
    assert running.ask(PROMPT, LENGTH, **OPTIONS).samples == expected
    assert pauses
    assert all(other.finish().samples for other in others)


def test_another_seed_or_choice_gives_another_reply(plain, expected):
    for other in (Sampling(temperature=0.9, seed=1), Sampling(temperature=0.9, choice=1)):
        tokens = [s.token for s in plain.ask(PROMPT, LENGTH, sampling=other).samples]
        assert tokens != [sample.token for sample in expected]


def test_scoring_a_reply_gives_the_logprobs_that_it_was_drawn_with(plain, expected):
    tokens = [*plain.processor.tokenize(PROMPT), *(sample.token for sample in expected)]
    scored = plain.ask(tokens, 0, sampling=SAMPLING, score_prompt=True)
    assert scored.scores[-LENGTH:] == expected
