"""A file of named arrays, made to be memory-mapped.

The arrays come first, each on a cache line. Then follow a JSON index, its length, and a checksum of
all that. The file is a cache: whatever is wrong with one, the answer is to make it again.
"""

import json
import mmap
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

_ALIGNMENT = 64
_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 16
_WRITE_BYTES = 8 << 20  # Large writes let the kernel cache the file in huge pages.


@dataclass(frozen=True, slots=True)
class PackedFile:
    arrays: dict[str, NDArray[Any]]
    checksum: str

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class PackedWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pending = bytearray()
        self._size = 0
        self._checksum = xxhash.xxh3_128()
        self._index: dict[str, tuple[str, int, int]] = {}

    def add(self, name: str, parts: Iterable[NDArray[Any]]) -> None:
        """Stores the parts as one flat array."""
        self._write(bytes(-self._size % _ALIGNMENT))
        offset, count, dtype = self._size, 0, ""
        for part in parts:
            self._write(part.tobytes())
            count, dtype = count + part.size, part.dtype.str
        self._index[name] = (dtype, count, offset)

    def finish(self) -> None:
        """Makes the file readable. It may then take more arrays, and be finished again."""
        index = json.dumps(self._index).encode()
        self._write(index + _LENGTH.pack(len(index)))
        self._write(self._checksum.digest())
        self._file.write(self._pending)
        self._file.flush()
        self._pending.clear()

    def _write(self, data: bytes) -> None:
        self._checksum.update(data)
        self._size += len(data)
        self._pending += data
        if whole := len(self._pending) // _WRITE_BYTES * _WRITE_BYTES:
            self._file.write(self._pending[:whole])
            del self._pending[:whole]


def read_packed(path: Path) -> PackedFile | None:
    """None if it is missing or damaged. Checking it also brings every page into memory."""
    try:
        with path.open("rb") as file:
            return map_packed(file)
    except (OSError, ValueError):
        return None


def map_packed(file: BinaryIO) -> PackedFile:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    ask_for_huge_pages(mapping)
    content, checksum = memoryview(mapping)[:-_CHECKSUM_BYTES], mapping[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_128_digest(content) != checksum:
        raise ValueError("the checksum is wrong")
    (length,) = _LENGTH.unpack(content[-_LENGTH.size :])
    index = json.loads(bytes(content[-_LENGTH.size - length : -_LENGTH.size]))
    arrays = {
        name: np.frombuffer(mapping, dtype, count, offset)
        for name, (dtype, count, offset) in index.items()
    }
    return PackedFile(arrays, checksum.hex())


def ask_for_huge_pages(mapping: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every Linux.
        mapping.madvise(mmap.MADV_HUGEPAGE)
