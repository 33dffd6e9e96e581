import os
from dataclasses import replace

import pytest

from firstword.errors import FirstwordError
from firstword.serving.backends.cpu.store import load_packed, packed_path


@pytest.fixture
def checkpoint(model, tmp_path):
    """The real model's first layer, in a file of its own that a test may touch."""

    class Files:
        paths, reading = (tmp_path / "weights",), None
        open = model.checkpoint.weights.open

    Files.paths[0].touch()
    whole = model.checkpoint.architecture
    cut = replace(whole, layers=whole.layers[:1], vocabulary_size=512)
    return replace(model.checkpoint, architecture=cut, weights=Files())


def load(folder, checkpoint, threads=2):
    shares = []
    packed = load_packed(folder, checkpoint, "q8", lambda: [range(40)], threads, shares.append)
    return packed.checksum, shares


def test_weights_are_packed_once_with_progress(tmp_path, checkpoint):
    checksum, shares = load(tmp_path, checkpoint)
    assert shares == sorted(shares)
    assert shares[-1] == 1
    assert load(tmp_path, checkpoint) == (checksum, [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_file_is_packed_again_to_the_same_bytes(tmp_path, checkpoint, damage, caplog):
    checksum, _ = load(tmp_path, checkpoint)
    path = packed_path(tmp_path, checkpoint, "q8")
    path.write_bytes(damage(path.read_bytes()))
    again, shares = load(tmp_path, checkpoint, threads=3)
    assert (again, shares[-1]) == (checksum, 1)
    assert "damaged" in caplog.text


def test_changed_weights_are_packed_again_in_place_of_the_old(tmp_path, checkpoint):
    load(tmp_path, checkpoint)
    os.utime(checkpoint.weights.paths[0], (1, 1))
    assert load(tmp_path, checkpoint)[1]
    assert len(list(tmp_path.glob("*.packed"))) == 1


def test_a_folder_that_cannot_be_written_is_named(tmp_path, checkpoint):
    with pytest.raises(FirstwordError, match=r"Cannot write packed weights.*FIRSTWORD_HOME"):
        load(checkpoint.weights.paths[0] / "inside a file", checkpoint)
