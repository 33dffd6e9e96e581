"""Opens a GGUF file with the gguf library."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderTensor

from firstword.errors import FirstwordError
from firstword.serving.models.config import Config
from firstword.serving.models.tensors import unreadable

_ARRAY_START = struct.Struct("<IQ")  # The type of the items, and how many there are.
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class Contents:
    metadata: Config
    tensors: dict[str, ReaderTensor]  # Memory-mapped, and known to lie within their file.


def read_contents(paths: Sequence[Path]) -> Contents:
    parts = [_read_part(path) for path in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    metadata = parts[0].metadata
    if metadata.whole("split.count", 0, least=0) > len(paths):
        metadata.refuse("split.count", "so its name must end like -00001-of-00002.gguf")
    return Contents(metadata, tensors)


def _read_part(path: Path) -> Contents:
    with path.open("rb") as file:
        start = file.read(8)
    if not start.startswith((b"GGUF", b"version ")) and path.suffix != ".gguf":
        raise FirstwordError(f"{path} is not a GGUF file. For any other model, name its folder.")
    if start.startswith(b"GGUF\0\0\0"):
        raise FirstwordError(f"{path} is a big-endian GGUF file, which is not supported.")
    if not start.startswith(b"GGUF"):
        raise unreadable(path, ValueError("it does not begin as a GGUF file does"))
    try:
        with np.errstate(all="raise"):
            reader = _Reader(path)
        values = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise FirstwordError(
                f"{path} has a kind of tensor that the gguf library does not know: {error}."
            ) from None
        raise unreadable(path, error) from None
    return Contents(Config(values, str(path)), {tensor.name: tensor for tensor in reader.tensors})


class _Reader(GGUFReader):
    # The library makes numpy arrays for each item of a list, which takes seconds for a vocabulary,
    # and has no public way round that. This uses its internals, `_get_field_parts` and
    # `gguf_scalar_to_np` (the same from 0.17 to 0.19), so pyproject.toml caps its version.
    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        content, start = self.data.data, orig_offs + _ARRAY_START.size
        kind, count = _ARRAY_START.unpack_from(content, orig_offs)
        if count > len(content) - start:
            raise ValueError("a list is longer than the file")
        parts: list[Any]
        if kind == GGUFValueType.STRING:
            parts, end = _strings(content, start, count)
        else:
            numbers = np.frombuffer(content, self.gguf_scalar_to_np[kind], count, start)
            parts, end = [numbers], start + numbers.nbytes
        types = [GGUFValueType.ARRAY, GGUFValueType(kind)]
        return end - orig_offs, parts, list(range(len(parts))), types


def _strings(content: memoryview, offset: int, count: int) -> tuple[list[memoryview], int]:
    strings = []
    for _ in range(count):
        start = offset + _LENGTH.size
        offset = start + _LENGTH.unpack_from(content, offset)[0]
        strings.append(content[start:offset])
    return strings, offset
