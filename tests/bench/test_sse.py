import itertools

from hypothesis import given
from hypothesis import strategies as st

from firstword.tools.bench.sse import EventParser

STREAM = ": hello\n\ndata: é1\n\nevent: two\nid: 7\ndata:2\ndata:  2\n\n\n\nretry: 5\n\ndata:3\n\n"
EVENTS = [(b"", "é1".encode()), (b"two", b"2\n 2"), (b"", b"3")]


@given(cuts=st.sets(st.integers(1, 80)), line_end=st.sampled_from(["\n", "\r\n", "\r"]))
def test_parsing_does_not_depend_on_packets_line_ends_or_a_space(cuts, line_end):
    stream, parser = STREAM.replace("\n", line_end).encode(), EventParser()
    pieces = (stream[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None]))
    assert [event for piece in pieces for event in parser.feed(piece)] == EVENTS
