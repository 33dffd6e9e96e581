"""A model's config or its tokenizer alone, with no download of its weights."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from firstword.errors import FirstwordError
from firstword.serving.models.config import Config
from firstword.serving.models.hub import find_file
from firstword.textfile import read_text

_HUB_NAME = re.compile(r"\w[\w.-]*(?:/[\w.-]+)?")


def read_config(model: str) -> Config:
    """`model` is a name on the hub, a folder, a config.json or a GGUF file."""
    if (path := _find(model, "config.json")).suffix.lower() != ".gguf":
        return Config.read(path)
    from firstword.serving.models.gguf.reader import read_contents
    from firstword.serving.models.gguf.settings import as_config
    from firstword.serving.models.gguf.splits import split_names

    return as_config(read_contents(tuple(map(path.with_name, split_names(path.name)))))


def read_tokenizer(model: str) -> Tokenizer:
    if (path := _find(model, "tokenizer.json")).suffix.lower() == ".gguf":
        from firstword.serving.models.loading import load_checkpoint

        return load_checkpoint(str(path)).tokenizer
    text = read_text(path.with_name("tokenizer.json"))
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise FirstwordError(f"Cannot read the tokenizer of {model}: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _find(model: str, name: str) -> Path:
    path = Path(model).expanduser() if model.startswith("~/") else Path(model)
    if model.strip() and path.exists():
        return path / name if path.is_dir() else path
    if not _HUB_NAME.fullmatch(model) or path.suffix.lower() in (".gguf", ".json"):
        raise FirstwordError(
            f"There is no file or folder {model!r}. A model on the hub is written owner/name."
        )
    return find_file(model, name)
