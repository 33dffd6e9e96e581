"""A user's text file, however it was saved, as plain text with `\\n` line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from firstword.errors import FirstwordError

_SAMPLE_BYTES = 4096
_GZIP_MARK = b"\x1f\x8b"
_ZIP_MARK = b"PK\x03\x04"
_ENCODINGS_BY_MARK = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_AS_WINDOWS_1252 = "firstword-windows-1252"


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Stream UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends, gzipped or not.

    A file that is missing, unreadable or not text raises `FirstwordError`.
    """
    try:
        with ExitStack() as stack:
            raw: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if raw.peek(2).startswith(_GZIP_MARK):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            encoding = _encoding(path, raw.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES])
            errors = _AS_WINDOWS_1252 if encoding == "utf-8-sig" else "strict"
            yield stack.enter_context(io.TextIOWrapper(raw, encoding, errors))
    except OSError as error:
        raise FirstwordError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (UnicodeDecodeError, EOFError, zlib.error) as error:
        raise FirstwordError(f"{path} is damaged or cut short: {error}.") from error


def _encoding(path: Path, sample: bytes) -> str:
    for mark, encoding in _ENCODINGS_BY_MARK.items():
        if sample.startswith(mark):
            return encoding
    if sample.startswith(_ZIP_MARK):
        raise FirstwordError(f"{path} is a workbook or an archive. Save it as CSV or plain text.")
    if 0 not in sample:
        return "utf-8-sig"
    # Unmarked UTF-16 shows as a zero beside most letters, always on the same side.
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 8 + 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    line = sample.count(b"\n", 0, sample.index(0)) + 1
    raise FirstwordError(f"{path} is not a text file: line {line} has a NUL byte.")


def _decode_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 nearly always come from a Windows program's default encoding."""
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS_1252, _decode_as_windows_1252)
