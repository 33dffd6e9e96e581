import pytest

from firstword import machine
from firstword.errors import FirstwordError
from firstword.units import parse_size_bytes


@pytest.fixture
def container(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 32)

    def with_files(files):
        for name, text in {"membership": "0::/pods/ours\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path, tmp_path / "membership"

    return with_files


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000"}, 12),
        ({"cpu.max": "350000 100000"}, 3),
        ({"pods/cpu.max": "200000 100000", "pods/ours/cpu.max": "800000 100000"}, 2),
        ({"pods/ours/cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_threads_follow_affinity_and_quota(container, files, cores):
    assert machine.usable_cores(*container(files)) == cores


def test_memory_follows_the_containers_limit(container):
    assert machine.available_memory_bytes(*container({"pods/memory.max": "123456\n"})) == 123456


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("512MB", 512e6), ("2g", 2e9), (" 1,5 GB", 1.5e9), ("1GiB", 2**30), ("4Gi", 2**32)],
)
def test_sizes_are_read_as_people_type_them(text, size_bytes):
    assert parse_size_bytes(text) == size_bytes


@pytest.mark.parametrize("text", ["4", "", "lots", "-1GB", "1,000MB"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(FirstwordError, match="not a size"):
        parse_size_bytes(text)
