"""A model larger than memory can be read, and nothing is read much more than once."""

from dataclasses import replace

import psutil
import pytest

from firstword.serving.models.files import local_file
from firstword.serving.models.loading import load_checkpoint
from tests.models.toy_gguf import write_gguf
from tests.models.toy_models import all_weights


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux lists a process's mappings.")
@pytest.mark.parametrize("as_gguf", [False, True])
def test_no_page_of_a_file_stays_mapped(toy, tmp_path, as_gguf):
    model, folder = toy("mixtral")
    checkpoint = load_checkpoint(str(write_gguf(model, tmp_path / "m.gguf") if as_gguf else folder))
    with checkpoint.weights.open() as weights:
        weights.read("embedding", 0, 300)
        mapped = {mapping.path for mapping in psutil.Process().memory_maps()}
    assert str(checkpoint.weights.paths[0].resolve()) not in mapped


@pytest.mark.parametrize("name", ["gpt-oss", "glm-4.7-flash", "granite-moe"])
def test_rearranged_weights_are_not_read_again_for_each_batch(toy, monkeypatch, name):
    sizes = []

    def counted(path):
        file = local_file(path)
        return replace(file, read=lambda at, n: sizes.append(n) or file.read(at, n))

    monkeypatch.setattr("firstword.serving.models.safetensors_tensors.local_file", counted)
    checkpoint = load_checkpoint(str(toy(name)[1]))
    all_weights(checkpoint, batch_rows=8)
    size_bytes = checkpoint.weights.paths[0].stat().st_size
    assert size_bytes <= sum(sizes) < 2 * size_bytes
