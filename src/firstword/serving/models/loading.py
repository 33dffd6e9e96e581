"""From what the user calls a model to its checkpoint."""

import re
from pathlib import Path

from firstword.errors import FirstwordError
from firstword.serving.models import hub
from firstword.serving.models.checkpoint import Checkpoint
from firstword.serving.models.folder import read_folder
from firstword.serving.models.safetensors_files import find_shards

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/[\w.-]+)?)(?::(?P<file>.+))?")


def load_checkpoint(
    model: str, max_context: int | None = None, vet: hub.Vet = lambda _: None
) -> Checkpoint:
    """`model` is a folder, a GGUF file, a name on the hub, or for a GGUF file there,
    `name:file` or `name:Q4_K_M`.

    `max_context` is the longest context that will be served, on which LongRoPE depends. No weight
    is read until they are opened.
    """
    try:
        path = _locate(model, vet)
        if path.is_dir():
            return read_folder(path, find_shards(path), model, max_context)
        from firstword.serving.models.gguf.loading import read_gguf

        return read_gguf(path, model, max_context)
    except OSError as error:
        raise FirstwordError(f"Cannot read {error.filename or model}: {error.strerror}.") from None


def _locate(model: str, vet: hub.Vet) -> Path:
    if not model.strip():
        raise FirstwordError("The model's name is empty.")
    path = Path(model).expanduser() if model.startswith("~/") else Path(model)
    if path.exists():
        return path
    name = _HUB_NAME.fullmatch(model)
    if name and name["file"]:
        return hub.find_gguf(name["repository"], name["file"], vet)
    if name and not model.endswith(".gguf"):
        return hub.find_folder(model, vet)
    raise FirstwordError(
        f"There is no file or folder {model!r}. "
        "A model on the hub is written owner/name, owner/name:Q4_K_M or owner/name:file.gguf."
    )
