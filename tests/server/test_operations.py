import json
import os
import signal
import socket
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from firstword.records.record import Outcome, RequestRecord, read_entries
from tests.server.watching import (
    ask,
    cached,
    get,
    metric,
    newly_read,
    pending,
    prose,
    turn,
    wait_until,
    wait_until_idle,
)

FAILING_BACKEND = """
from pathlib import Path
from firstword.serving.backends.cpu.backend import CpuBackend
run = CpuBackend.run
def run_until_told(*arguments):
    if (Path(__file__).parent / "fail").exists():
        raise MemoryError
    return run(*arguments)
CpuBackend.run = run_until_told
"""


def refusal(*arguments):
    command = [sys.executable, "-m", "firstword", "serve", *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    assert "Traceback" not in ended.stderr
    return ended.stderr.splitlines()[-1]


def test_a_busy_port_gets_one_clear_line(small_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in refusal(small_model, "--port", port)


@pytest.mark.parametrize(
    ("flag", "value"), [("--cache-memory", "9000GB"), ("--cache-memory", "1KB"), ("--ttft", "800")]
)
def test_a_setting_that_cannot_work_is_named(small_model, flag, value):
    assert flag in refusal(small_model, "--port", 0, flag, value)


def test_metrics_count_what_was_served(server):
    wait_until_idle(server)
    names = ("prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count")
    before = [metric(server, name) for name in names]
    usage = ask(server, turn(prose(20, "counted")), max_tokens=3, ignore_eos=True)["usage"]
    wait_until_idle(server)
    gains = [metric(server, name) - value for name, value in zip(names, before, strict=True)]
    assert gains == [usage["prompt_tokens"], 3, 1]
    families = text_string_to_metric_families(get(server, "/metrics")[1])
    assert "firstword_kv_cache_usage_perc" in {family.name for family in families}


def test_overload_is_a_429_and_the_log_has_it_all_but_the_text(start_server, tmp_path):
    log = tmp_path / "requests.jsonl"
    with start_server("--max-wait", "200ms", "--tpot", "0.001ms", "--request-log", log) as server:
        wait_until(lambda: "cannot meet --tpot" in server.output)
        for question in ("Why?", "How?"):
            ask(server, turn(question, prose(100, "logged")), max_tokens=2, ignore_eos=True)
        with pending(server, turn(prose(6000, "first"))):
            wait_until(lambda: metric(server, "num_requests_waiting"))
            with pending(server, turn(prose(6000, "second")), stream=True) as connection:
                response = connection.getresponse()
                assert response.status == 429
                assert int(response.headers["Retry-After"]) >= 1
        wait_until_idle(server)
    first, second, *others = read_entries(log, [RequestRecord])
    assert [record.outcome for record in others] == [Outcome.REJECTED, Outcome.CANCELLED]
    assert second.tokens.cached > 100
    assert second.timings.ttft_ms == second.latency.ttft_ms
    assert first.prefix.hashes[0] == second.prefix.hashes[0]
    assert first.prefix.hashes[-1] != second.prefix.hashes[-1]
    assert "river" not in log.read_text()


def test_sigterm_lets_a_reply_end_and_its_prefix_outlives_the_restart(start_server, tmp_path):
    messages, flags = turn(prose(200, "kept")), ("--cache-dir", tmp_path / "cache")
    with (
        start_server(*flags) as server,
        pending(server, messages, max_tokens=60, ignore_eos=True) as connection,
    ):
        wait_until(lambda: metric(server, "num_requests_running"))
        server.process.send_signal(signal.SIGTERM)
        before = json.load(connection.getresponse())
        assert before["usage"]["completion_tokens"] == 60
        assert server.process.wait(60) == 0
    with start_server(*flags) as server:
        after = ask(server, messages, max_tokens=60, ignore_eos=True)
    assert newly_read(after) <= 16
    assert after["choices"] == before["choices"]


def test_beyond_loopback_only_a_pinned_prompt_is_shared(start_server, tmp_path):
    pinned = tmp_path / "agent.txt"
    pinned.write_text(prose(100, "pinned"))
    advice = "Answer each caller with care. Never guess at a price, and keep it short. " * 3

    def miss(minute, **options):
        reply = ask(server, turn("Hi", f"It is 09:{minute}. {advice}"), **options)
        return reply["timings"].get("cache_miss")

    with start_server("--host", "0.0.0.0", "--warm", pinned) as server:
        assert cached(ask(server, turn("Hi", pinned.read_text()), cache_salt="new")) >= 100
        assert not any([miss(11), miss(12), miss(13, prompt_cache_key="mine")])
        assert miss(14, prompt_cache_key="mine")["cause"] == "clock"
        assert not miss(15, prompt_cache_key="theirs")
        assert not any([miss(16, prompt_cache_key=""), miss(17, prompt_cache_key="")])


def test_when_the_engine_dies_clients_get_an_error_and_health_fails(start_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAILING_BACKEND)
    with (
        start_server(env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}) as server,
        pending(server, turn("Hi"), max_tokens=4000, ignore_eos=True, stream=True) as connection,
    ):
        response = connection.getresponse()
        assert get(server, "/health")[0] == 200
        (tmp_path / "fail").touch()
        assert "The engine has failed" in response.read().decode()
        assert get(server, "/health")[0] == 503
        with pending(server, turn("Hi")) as later:
            assert later.getresponse().status == 503


def test_the_terminal_chat_talks_to_a_server(server):
    command = [sys.executable, "-m", "firstword", "chat", f"{server.url}/v1"]
    typed = "What is the capital of France? One word.\n"
    ended = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=300)
    assert "first token" in ended.stdout
    assert "prompt tokens cached" in ended.stdout


def test_a_key_sees_only_its_own_requests_live_and_its_choices_are_not_others(start_server):
    def live_requests(key):
        request = Request(f"{server.url}/pages/live", headers={"Authorization": f"Bearer {key}"})
        with urlopen(request) as response:
            return json.load(response)["requests"]

    with start_server("--api-key", "one", "--api-key", "two", "--max-wait", "0s") as server:
        reply = ask(server, turn(prose(50, "keyed")), {"Authorization": "Bearer one"}, n=3)
        assert len(reply["choices"]) == 3
        assert (live_requests("one"), live_requests("two")) == (3, 0)
