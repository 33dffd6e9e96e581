import errno
import shutil
import stat
from pathlib import Path

import pytest

from firstword.serving.engine.page_files import PageFiles
from firstword.serving.scheduling.sampling import Sampling

PROMPT = list(range(1000, 1100))  # Six full pages.
OPTIONS = {"sampling": Sampling(seed=1, top_logprobs=2), "ignore_eos": True}


@pytest.fixture
def stored(engine, tmp_path):
    """The reply of an engine that has since stopped."""
    running = engine(cache_dir=tmp_path)
    reply = running.ask(PROMPT, 4, **OPTIONS)
    running.runtime.close()
    return reply


def test_a_prefix_outlives_a_restart_within_its_partition(engine, tmp_path, stored):
    running = engine(cache_dir=tmp_path)
    assert running.ask(PROMPT, 4, partition="other", **OPTIONS).summary.cached_tokens == 0
    reply = running.ask(PROMPT, 4, **OPTIONS)
    assert (reply.summary.cached_tokens, reply.samples) == (96, stored.samples)
    running.runtime.close()  # Or a file could be renamed while we look.
    for path in [tmp_path / "pages", *tmp_path.glob("pages/*")]:
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def test_a_prefix_outlives_eviction(engine, tmp_path, stored):
    running = engine(cache_dir=tmp_path, cache_bytes=15 * 10**5)
    for prompt in (PROMPT, PROMPT[::-1]):
        running.ask(prompt, 1)
    reply = running.ask(PROMPT, 4, **OPTIONS)
    assert (reply.summary.cached_tokens, reply.samples) == (96, stored.samples)


def test_damaged_files_are_misses_and_are_mended(engine, tmp_path, stored):
    flipped, cut, swapped, source, *_ = sorted(tmp_path.glob("pages/*"))
    content = flipped.read_bytes()
    flipped.write_bytes(content[:5000] + bytes([content[5000] ^ 1]) + content[5001:])
    cut.write_bytes(cut.read_bytes()[:-1])
    shutil.copy(source, swapped)
    (tmp_path / "pages/killed.1.unfinished").write_bytes(b"half")
    cached = []
    for _ in range(2):
        running = engine(cache_dir=tmp_path)
        reply = running.ask(PROMPT, 4, **OPTIONS)
        running.runtime.close()
        assert reply.samples == stored.samples
        cached.append(reply.summary.cached_tokens)
    assert cached[0] < cached[1] == 96
    assert not list(tmp_path.glob("pages/*.unfinished"))


def test_a_full_disk_costs_only_a_warning(engine, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    running = engine(cache_dir=tmp_path)
    monkeypatch.setattr(Path, "replace", full)
    replies = [running.ask(prompt, 2) for prompt in (PROMPT, PROMPT[::-1])]
    running.runtime.close()
    assert all(reply.summary.finish for reply in replies)
    assert caplog.text.count("No space left") == 1
    assert not list(tmp_path.glob("pages/*"))


def test_the_cap_evicts_the_end_of_a_prefix_before_its_start(engine, tmp_path, stored):
    page_bytes = next(tmp_path.glob("pages/*")).stat().st_size
    running = engine(cache_dir=tmp_path, cache_dir_bytes=8 * page_bytes)
    running.ask(PROMPT[::-1][:70], 1)
    running.runtime.close()
    assert len(list(tmp_path.glob("pages/*"))) == 8
    assert engine(cache_dir=tmp_path).ask(PROMPT, 1).summary.cached_tokens == 64


def test_another_models_file_is_a_miss_even_under_the_right_name(tmp_path):
    theirs = PageFiles(tmp_path, 10**6, "their model", page_bytes=4)
    (key,) = PageFiles(tmp_path, 10**6, "our model", 4).keys("", [1, 2], 2)
    assert [key] != theirs.keys("", [1, 2], 2)
    theirs.write(key, b"page")
    assert theirs.read(key) == b"page"
    assert PageFiles(tmp_path, 10**6, "our model", 4).read(key) is None


def test_version_1_of_a_page_file_reads(tmp_path):
    """A change to keys or bytes needs a new FORMAT_VERSION, and a new fixture."""
    shutil.copytree(Path(__file__).parent / "fixtures" / "pages_v1", tmp_path / "pages")
    (tmp_path / "pages").chmod(0o700)
    files = PageFiles(tmp_path, 10**6, "model", page_bytes=4)
    (key,) = files.keys("partition", [1, 2], page_tokens=2)
    assert files.read(key) == b"page"


def test_a_cache_folder_that_is_deleted_fills_again(engine, tmp_path):
    first = engine(cache_dir=tmp_path / "cache")
    first.ask(PROMPT, 1)
    first.runtime.close()
    running = engine(cache_dir=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    running.ask(PROMPT, 1)
    running.runtime.close()
    assert not (tmp_path / "cache/pages").stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    assert engine(cache_dir=tmp_path / "cache").ask(PROMPT, 1).summary.cached_tokens == 96
