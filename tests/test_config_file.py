from dataclasses import replace
from pathlib import Path

import pytest

from firstword import config_file
from firstword.config_file import (
    config_text,
    differences,
    read_config,
    replace_file,
    settings_from,
)
from firstword.errors import FirstwordError
from firstword.settings import Settings

FIXTURE = Path(__file__).parent / "tuning/fixtures/config_v1.toml"


def test_a_stored_config_opens():
    values = read_config(FIXTURE)
    assert (values["port"], values["allow-host"]) == (9000, ["voice.example"])
    assert settings_from(values) == Settings(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", ttft_s=0.6, step_s=0.085, cache_bytes=2 * 10**9
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(tmp_path, encoding):
    (path := tmp_path / "c.toml").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert read_config(path) == read_config(FIXTURE)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max-num-seq = 4", "no key 'max-num-seq'. Did you mean 'max-num-seqs'"),
        ("ttft = 600", "ttft: The duration '600' has no unit"),
        ("threads = true", "threads: True is not a whole number"),
        ("short-first = nan", "short-first: nan is not a number"),
        ('policy = "fifo"', "not one of deadline, fcfs, hrrn"),
        ('port = "80"', "port must be a whole number"),
        ("max_wait = '1s'\nmax-wait = '2s'", "given twice"),
        ("version = 2", "has version 2"),
        ("ttft = 600ms", "not valid TOML.*line 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, said):
    (path := tmp_path / "c.toml").write_text(text)
    with pytest.raises(FirstwordError, match=said):
        read_config(path)


def test_changes_are_written_over_a_file_and_read_back(tmp_path):
    old = settings_from(read_config(FIXTURE))
    new = replace(old, model='a "b"\n', step_s=None, tpot_s=0.0125, cache_bytes=2**30, threads=3)
    (path := tmp_path / "c.toml").write_text(config_text(differences(new, old), ["A\nB"], FIXTURE))
    assert settings_from(read_config(path)) == replace(
        new, cache_bytes=pytest.approx(2**30, abs=10)
    )
    assert path.read_text().startswith("#: A B\n") and "# Behind the proxy." in path.read_text()


def test_a_replaced_file_is_kept_and_a_failure_loses_nothing(tmp_path, monkeypatch):
    path = tmp_path / "c.toml"
    assert replace_file(path, "first") is None
    path.chmod(0o600)
    kept = [replace_file(path, text).read_text() for text in ("second", "third")]
    assert kept == ["first", "second"] and path.stat().st_mode & 0o777 == 0o600

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(config_file.os, "fsync", full)
    with pytest.raises(FirstwordError, match="No space left"):
        replace_file(path, "fourth")
    assert path.read_text() == "third" and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("value", ["'{\"enable_thinking\":false}'", "{ enable_thinking = false }"])
def test_a_templates_defaults_are_json_or_a_table(tmp_path, value):
    (path := tmp_path / "serve.toml").write_text(f"chat-template-kwargs = {value}")
    settings = settings_from(read_config(path))
    assert {settings} == {Settings(chat_template_kwargs='{"enable_thinking": false}')}
    assert "chat_template_kwargs" in repr(settings)
    assert "chat_template_kwargs" not in repr(Settings())


@pytest.mark.parametrize("value", ["[1]", "{", 3, '{"a": NaN}'])
def test_a_templates_defaults_must_be_an_object(value):
    with pytest.raises(FirstwordError, match=r"--chat-template-kwargs: .* is not a JSON object"):
        settings_from({"chat-template-kwargs": value})
