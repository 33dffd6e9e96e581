"""Reads ranges of a file of weights. Nothing is mapped, so what was read leaves no pages behind."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from firstword.errors import FirstwordError

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True, slots=True)
class File:
    """On a disk, or still on the hub."""

    name: str
    size_bytes: int
    read: Callable[[int, int], bytes]  # From an offset, exactly so many bytes.


def local_file(path: Path) -> File:
    def read(offset: int, size: int) -> bytes:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                content = file.read(size)
        except OSError as error:
            raise FirstwordError(f"Cannot read {path}: {error.strerror}.") from None
        if len(content) < size:
            raise unreadable(path, EOFError("it ends within a tensor"))
        return content

    return File(str(path), path.stat().st_size, read)


def unreadable(path: Path, error: Exception) -> FirstwordError:
    """Says why a library could not open a file of weights, in terms of what to do about it."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as cause:
        return FirstwordError(f"Cannot read {path}: {cause.strerror}.")
    if start == _LFS_POINTER:
        return FirstwordError(f"{path} is only a Git LFS pointer. Run `git lfs pull` beside it.")
    detail = " ".join(str(error).split())[:120]
    # In the hub's cache a file is a link, and a download would only link the same bytes again.
    culprit = path.resolve() if path.is_symlink() else "it"
    return FirstwordError(
        f"{path} is cut short or damaged ({detail}). Delete {culprit} and download it again."
    )
