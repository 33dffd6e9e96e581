import json
import time
import tomllib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from firstword.cli import app
from firstword.records.record import read_entries
from firstword.tools.simulator import calibration, host
from firstword.tools.tuning import ab_test, machines, rounds, study, tuners
from firstword.tools.tuning.gates import Gate
from firstword.tools.tuning.live.controller import LEAST_REQUESTS, Decision
from tests.tuning.made_up import record


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def brief(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(calibration, "_TIMING_S", 0)
    monkeypatch.setattr(host, "_CONVERSATION_REQUESTS", 2)
    monkeypatch.setattr(host, "_LONG_PROMPT_TOKENS", 100)
    monkeypatch.setattr(tuners, "_WINDOW_REQUESTS", 6)
    monkeypatch.setattr(study, "_MOST_TRIALS", 4)


def test_simulate_calibrates_once_and_reports_as_bench_does(brief, small_model):
    words = ["simulate", small_model, "--rate", 1, "--requests", 20, "--json"]
    first, second = run(*words, "--recalibrate"), run(*words, "--out", "run.jsonl")
    assert "Timing" in first.stderr and "Timing" not in second.stderr
    assert json.loads(first.stdout) == json.loads(second.stdout)
    assert json.loads(run("report", "run.jsonl", "--json").stdout)["runs"][0]["requests"] == 20


def test_tune_replaces_a_bad_config_and_keeps_the_old_one(brief, small_model, monkeypatch):
    def run_round(self, command, window, with_answers):
        bad = "--max-num-batched-tokens=2" in command.words(0)
        return rounds.Round([record(900 if bad else 100)] * 5, 10**8)

    monkeypatch.setattr(rounds.Tester, "run", run_round)
    monkeypatch.setattr(ab_test, "tokens_gate", lambda *_: Gate("tokens", True, "not asked"))
    monkeypatch.setattr(machines.machine, "usable_cores", lambda: 1)
    old = f'model = "{small_model}"\nport = 9000 # Ours.\nmax-num-batched-tokens = 2\n'
    Path("mine.toml").write_text(old)
    result = run("tune", "--out", "mine.toml", "--rate", 1, "--output-tokens", 2)
    assert "Change to " in result.stdout and "Bottleneck: " in result.stderr
    assert tomllib.loads(new := Path("mine.toml").read_text())["max-num-batched-tokens"] > 2
    assert "port = 9000 # Ours." in new and "Gate gain: TTFT p95 89% lower" in new
    assert Path("mine.toml.old1").read_text() == old


def test_autotune_decides_while_it_serves_and_stores_no_text(start_server, tmp_path):
    config, log = tmp_path / "server.toml", tmp_path / "decisions.jsonl"
    config.write_text(f'autotune = true\nautotune-slice = "200ms"\nautotune-log = "{log}"\n')
    with start_server("--config", config) as server, server.openai() as client:

        def ask(number):
            messages = [{"role": "user", "content": f"Secret {number}"}]
            return client.chat.completions.create(model="", messages=messages, max_tokens=1)

        def tuning():
            with urllib.request.urlopen(f"{server.url}/pages/live") as page:
                return json.load(page)["tuning"]

        assert tuning() == {"state": "Watching the traffic.", "decisions": []}
        with ThreadPoolExecutor(8) as pool:
            assert len(list(pool.map(ask, range(LEAST_REQUESTS)))) == LEAST_REQUESTS
        deadline_s = time.monotonic() + 120
        while not tuning()["decisions"] and time.monotonic() < deadline_s:
            time.sleep(0.2)
        [shown] = tuning()["decisions"]
    [stored] = read_entries(log, [Decision])
    assert stored.summary == shown["summary"] and stored.findings[0].startswith("Traffic: ")
    assert "Secret" not in log.read_text()
