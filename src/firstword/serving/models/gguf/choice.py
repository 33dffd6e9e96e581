"""Picks a repository's GGUF file by its name, or by its quantization, as in `Q4_K_M`."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from firstword.errors import FirstwordError
from firstword.serving.models.gguf.splits import split_names

# What is published beside models: vision towers, importance matrices and drafters.
_ACCESSORY = re.compile(r"mmproj|^(mtp|eagle3|dflash)-|(^|[.-])imatrix\.gguf$", re.IGNORECASE)


def gguf_models(files: Collection[str]) -> list[str]:
    """A split model is listed once, by its first part."""
    ggufs = [name for name in files if name.lower().endswith(".gguf")]
    models = [name for name in ggufs if not _ACCESSORY.search(PurePosixPath(name).name)]
    return sorted({split_names(name)[0] for name in models})


def pick_gguf(repository: str, files: Collection[str], wanted: str) -> list[str]:
    """The names of the model's parts, or none if nothing fits."""
    if wanted.lower().endswith(".gguf"):
        if wanted in files:
            return split_names(wanted)
        pattern = rf"(^|/){re.escape(split_names(wanted)[0])}$"
    else:  # Q4_K is not Q4_K_M, and F16 is not BF16.
        pattern = rf"(^|[-._/]){re.escape(wanted)}[-./]"
    found = [name for name in gguf_models(files) if re.search(pattern, name, re.IGNORECASE)]
    if len(found) > 1:
        raise FirstwordError(
            f"{repository} has {len(found)} files for {wanted!r}: {', '.join(found)}. "
            f"Name one, as in {repository}:{found[0]}."
        )
    return split_names(found[0]) if found else []
