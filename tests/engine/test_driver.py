import threading
import time

import pytest

from firstword.errors import EngineStopped, FirstwordError, InvalidRequest
from firstword.serving.backends.cpu.backend import CpuBackend
from firstword.serving.scheduling.sampling import Sampling
from firstword.serving.scheduling.task import Finish
from firstword.serving.text.chat import Conversation
from firstword.serving.text.layout import OutputConstraints, Schema

LONG = " ".join(str(number) for number in range(1500))


def test_a_cancelled_stream_ends_and_frees_its_pages(plain):
    pending = plain.start("Once", 5000, ignore_eos=True).next()
    plain.runtime.driver.cancel(pending.submission)
    assert pending.finish().summary.finish is None
    assert pending.summary.output_tokens < 1000
    assert plain.scheduler.cache.available_pages == plain.scheduler.cache.pages


def test_a_cancelled_reply_closes_its_grammar(plain):
    pending = plain.start("Once", 5000, constraints=OutputConstraints(answer=Schema({})))
    plain.runtime.driver.cancel(pending.submission)
    assert pending.finish().submission.outputs[0].grammar.closed.is_set()
    assert pending.submission.admitted.exception(timeout=120) is None


def test_a_newer_read_ahead_replaces_the_older_with_its_key_only(engine):
    running = engine()
    older = running.start(LONG, 0, cache_key="call")
    others = running.start(f"a {LONG}", 0, cache_key="call", partition="another tenant")
    running.start(LONG[:50], 0, cache_key="call")
    assert older.finish().summary.finish is Finish.LENGTH
    assert older.task.id not in running.scheduler.tasks
    assert others.task.id in running.scheduler.tasks


def test_the_parts_of_the_first_token_add_up(engine):
    running = engine(policy="fcfs")
    first, second = running.start(LONG[:700], 2), running.start("Hello", 2)
    timings = second.finish().summary.timings
    assert timings.tokenize_ms + timings.queue_ms + timings.prefill_ms == pytest.approx(
        timings.ttft_ms
    )
    assert timings.queue_ms > timings.prefill_ms > 0
    assert first.finish().summary.timings.prefill_ms > first.summary.timings.queue_ms


def test_a_failing_engine_tells_everybody(engine, monkeypatch):
    running = engine()
    pending = running.start("Once", 5000, ignore_eos=True).next()
    monkeypatch.setattr(CpuBackend, "run", lambda *_: 1 / 0)
    with pytest.raises(EngineStopped, match="ZeroDivisionError"):
        pending.finish()
    with pytest.raises(EngineStopped):
        running.start("Again", 1)


def test_a_reply_is_clamped_to_the_context_and_a_prompt_never_is(engine):
    running = engine(max_context=20)
    reply = running.ask([7] * 15, 100, ignore_eos=True)
    assert (reply.summary.output_tokens, reply.summary.finish) == (5, Finish.LENGTH)
    with pytest.raises(InvalidRequest, match=r"20 tokens.*holds 20"):
        running.start([7] * 20, 1)


def test_min_tokens_holds_back_the_end(plain):
    eager = Sampling(
        temperature=0, bias=dict.fromkeys(plain.processor.checkpoint.end_tokens, 100.0)
    )
    assert plain.ask("Hi", 20, sampling=eager).summary.output_tokens == 1
    assert plain.ask("Hi", 20, sampling=eager, min_tokens=5).summary.output_tokens == 6


def test_pinned_prompts_may_take_half_the_cache_at_most(engine):
    runtime = engine(cache_bytes=2 * 10**6).runtime
    before = runtime.processor.context_tokens
    runtime.pin(Conversation([{"role": "system", "content": LONG[:40]}]))
    assert runtime.processor.context_tokens < before
    with pytest.raises(FirstwordError, match="over half the cache"):
        runtime.pin(Conversation([{"role": "system", "content": LONG[40:100]}]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache_bytes": 10**15}, "Too little memory"),
        ({"cache_bytes": 10**6, "max_context": 4096}, "a context of 4096 tokens needs"),
        ({"max_context": 10**6}, "made for at most 8192"),
        ({"draft_model": "any", "speculate": "off"}, "no use with --speculate off"),
    ],
)
def test_settings_that_cannot_work_are_explained(engine, settings, message):
    with pytest.raises(FirstwordError, match=message):
        engine(**settings)


def test_an_idle_engine_plans_nothing(plain, monkeypatch):
    plain.ask("Once", 2)
    plans = []
    monkeypatch.setattr(plain.scheduler, "plan", plans.append)
    time.sleep(0.2)
    assert len(plans) <= 1  # The one that found nothing to do.


def test_a_fault_in_one_replys_parser_ends_only_that_reply(plain):
    other = plain.start("Once", 20, ignore_eos=True)
    broken = plain.start("Twice", 2000, ignore_eos=True)
    broken.submission.outputs[0].parser.add = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        broken.finish()
    assert other.finish().summary.output_tokens == 20


def test_a_fault_in_admission_reaches_its_caller(engine, monkeypatch):
    running = engine()
    monkeypatch.setattr(running.scheduler, "add", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        running.ask("Once", 1)


def test_closing_ends_the_thread_even_while_it_reads_its_inbox(engine, monkeypatch):
    driver, reading = engine().runtime.driver, threading.Event()

    def settle_until_stopped():
        reading.set()
        while not driver.stopped or driver._inbox.empty():
            time.sleep(0.001)

    monkeypatch.setattr(driver.grammars, "settle", settle_until_stopped)
    driver.configure(driver.stats.settings)
    assert reading.wait(120)
    (closing := threading.Thread(target=driver.close, daemon=True)).start()
    closing.join(120)
    assert not closing.is_alive()
