import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstword.tools.bench.dialects import DIALECTS
from firstword.tools.bench.stream import StreamDecoder
from tests.bench.scripted import delta, ending, event

WORDS = st.sampled_from(["a", " b", "", '"', "\\", "\n\n", "é", "content", "assistant"])
EVENTS = st.one_of(
    WORDS.map(lambda text: delta(content=text)),
    WORDS.map(lambda text: delta(role="assistant", content=text)),
    WORDS.map(lambda text: delta(content=text, reasoning="hm")),
    WORDS.map(lambda text: b"data: %s\n\n" % json.dumps({"choices": [{"text": text}]}).encode()),
    st.sampled_from([b": ping\n\n", event({"error": "no"}), ending()]),
)


def read(pieces):
    stream = StreamDecoder(DIALECTS["chat"], None)
    stream.status = 200
    any(map(stream.feed, pieces))
    return stream.ended(), stream.reply.pieces, len(stream.reply.stamps_s)


@given(st.lists(st.lists(EVENTS, min_size=1, max_size=2).map(b"".join), max_size=12))
def test_whole_events_read_as_they_do_byte_by_byte(pieces):
    assert read(pieces) == read(bytes([byte]) for byte in b"".join(pieces))


@pytest.mark.parametrize("text", ["one", 'a "b"\n', "é"])
def test_an_event_like_the_last_is_not_parsed_again(monkeypatch, text):
    parsed, parse = [], StreamDecoder._parse
    monkeypatch.setattr(StreamDecoder, "_parse", lambda *call: parsed.append(call) or parse(*call))
    assert read([delta(content="Hi"), delta(content=text)])[1:] == (["Hi", text], 2)
    assert len(parsed) == 1
