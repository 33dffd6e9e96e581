"""What every dialect owes its callers."""

import signal
import time

import pytest

from firstword.serving.server.delivery import KEEP_ALIVE_S
from tests.server.watching import metric, prose, wait_until, wait_until_idle
from tests.server.wire import (
    CHAT,
    DIALECTS,
    MESSAGES,
    RESPONSES,
    TEXT,
    ask,
    body_for,
    call,
    connect,
    send,
)

every_dialect = pytest.mark.parametrize("path", DIALECTS)


def cached_tokens(reply):
    usage = reply["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@every_dialect
def test_a_reply_accounts_for_its_first_token_streamed_or_not(server, path):
    events = call(server, path, body_for(path, stream=True)).events
    (last,) = (e for event in events if "timings" in (e := event.get("response", event)))
    for timings in (last["timings"], ask(server, path, body_for(path))["timings"]):
        parts = timings["tokenize_ms"] + timings["queue_ms"] + timings["prefill_ms"]
        assert 0 < timings["ttft_ms"] == pytest.approx(parts)


@every_dialect
def test_a_prompt_is_read_ahead_within_its_salt(server, path):
    text = prose(20, path)
    ask(server, path, body_for(path, text, 0, cache_salt=path))
    assert cached_tokens(ask(server, path, body_for(path, text, cache_salt=path))) > 20
    assert cached_tokens(ask(server, path, body_for(path, text, cache_salt=f"not {path}"))) == 0


@every_dialect
def test_a_request_is_judged_by_its_own_target(server, path):
    def on_target(ttft_ms):
        before = metric(server, "request_on_target_total")
        answer = call(server, path, body_for(path, priority=-1), {"x-slo-ttft-ms": ttft_ms})
        assert answer.status == 200
        return metric(server, "request_on_target_total") - before

    assert (on_target("1e308"), on_target("1e-320")) == (1, 0)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_miss_is_explained(server, path):
    for clock in ("09:41", "10:17"):
        text = f"It is {clock}. {prose(30, path)}"
        miss = ask(server, path, body_for(path, text, cache_salt=f"miss {path}"))["timings"][
            "cache_miss"
        ]
    assert (miss["cause"], miss["message"], miss["character"]) == ("clock", 0, 6)


@every_dialect
@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_ends_a_reply(server, path, stream):
    before = metric(server, "generation_tokens_total")
    with connect(server) as connection:
        send(connection, path, body_for(path, max_tokens=5000, ignore_eos=True, stream=stream))
        wait_until(lambda: metric(server, "num_requests_running"))
    wait_until_idle(server)
    assert metric(server, "generation_tokens_total") - before < 1000


def test_a_stream_that_waits_gets_comments_and_no_event_before_its_first_token(server):
    with connect(server) as connection:
        send(connection, MESSAGES, body_for(MESSAGES, prose(7000, "waits"), stream=True))
        response = connection.getresponse()
        # Stopped, the process sees its seconds pass without reading the prompt on any machine.
        server.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(KEEP_ALIVE_S)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert response.readline().startswith(b":")
    wait_until_idle(server)


def test_overload_is_a_429_in_every_dialect(start_server):
    flags = ("--max-wait", "1ms", "--policy", "fcfs", "--max-num-batched-tokens", 32)
    with start_server(*flags) as server, connect(server) as first:
        send(first, TEXT, body_for(TEXT, prose(7000, "first")))
        wait_until(lambda: metric(server, "num_requests_waiting"))
        for path in DIALECTS:
            answer = call(server, path, body_for(path, stream=True))
            assert (answer.status, answer.error["type"]) == (429, "rate_limit_error")
            assert int(answer.headers["retry-after"]) >= 1
