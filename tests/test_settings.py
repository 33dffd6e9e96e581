import pickle
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from firstword.cli import app
from firstword.errors import FirstwordError
from firstword.settings import FLAGS, LIVE_FIELDS, ServerOptions, Settings


@pytest.fixture
def serve(monkeypatch):
    """Runs `firstword serve` up to where it would listen."""
    served = []
    monkeypatch.delenv("FIRSTWORD_API_KEY", raising=False)
    module = import_module("firstword.cli.serve")
    monkeypatch.setattr(module, "_serve_here", lambda *chosen: served.extend(chosen))

    def run(words, **more):
        result = CliRunner().invoke(app, f"serve {words}", catch_exceptions=False, **more)
        return served or result.exit_code

    return run


def test_every_field_is_a_flag_of_serve_and_a_key_of_the_config_file():
    parameters = typer.main.get_command(app).commands["serve"].params
    assert {each.name.replace("_", "-") for each in parameters} == {"config", *FLAGS}
    assert len(FLAGS) == len(fields(Settings)) + len(fields(ServerOptions))


def test_no_flags_give_the_defaults(serve):
    assert serve("") == [Settings(), ServerOptions()]
    assert (Settings.ttft_s, Settings.cache_dir_bytes) == (0.8, 8 * 10**9)


def test_flags_outrank_the_environment_which_outranks_the_file(serve, tmp_path):
    (path := tmp_path / "c.toml").write_text(
        'model = "m"\nport = 1\n'
        'ttft = "1s"\ntpot = "2s"\napi_key = "c"\nwarm = "w"\nautotune = true'
    )
    assert serve(f"--config {path} --port 2 --ttft 3s", env={"FIRSTWORD_API_KEY": "a b"}) == [
        Settings(model="m", ttft_s=3, tpot_s=2),
        ServerOptions(port=2, api_key=("a", "b"), warm=(Path("w"),), autotune=True),
    ]


@pytest.mark.parametrize("words", ["--port 65536", "--threads 0", "--policy fifo", "--replicas 0"])
def test_a_value_outside_what_help_shows_is_a_usage_error(serve, words):
    assert serve(words) == 2


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--tile-tokens 65", "--tile-tokens: 65 is not a whole number from 1 to 64"),
        ("--streaming-share 2", "--streaming-share: 2.0 is not a number from 0 to 1"),
        ("--autotune-slice 5", "--autotune-slice: The duration '5' has no unit"),
    ],
)
def test_any_other_bad_value_is_named(serve, words, said):
    with pytest.raises(FirstwordError, match=said):
        serve(words)


def test_only_scheduling_changes_live():
    assert "streaming_share" in LIVE_FIELDS and "threads" not in LIVE_FIELDS


def test_settings_cross_processes_as_keys():
    settings = Settings(threads=2, cache_dir=Path("kv"))
    copy = pickle.loads(pickle.dumps(settings))
    assert (copy, hash(copy), repr(copy)) == (settings, hash(settings), repr(settings))
