import codecs
import gzip

import pytest

from firstword.errors import FirstwordError
from firstword.textfile import read_text

TEXT = "Café “au lait”\nsecond line\n"
SAVED = {
    "utf-8": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "unmarked-utf-16-le": TEXT.encode("utf-16-le"),
    "unmarked-utf-16-be": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "windows-1252": TEXT.encode("cp1252"),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (path := tmp_path / "text").write_bytes(SAVED[form])
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"PK\x03\x04\x14\x00", "workbook"),
        (b"\x7fELF" + bytes(40), "not a text file"),
        (b"one\ntwo\0\nthree\n", "line 2 has a NUL"),
        (SAVED["utf-16"][:-1], "cut short"),
        (SAVED["gzip"][:-12], "cut short"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, content, cause):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(FirstwordError, match=cause):
        read_text(path)
