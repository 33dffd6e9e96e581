from hypothesis import given
from hypothesis.strategies import lists, text

from firstword.serving.text.stops import StopFilter

WORDS = text("abc", max_size=4)


def filtered(pieces, stops):
    stop_filter, sent = StopFilter(stops), ""
    for piece in pieces:
        sent += stop_filter.add(piece)
        if stop_filter.matched:
            return sent, stop_filter.matched
    return sent + stop_filter.finish(), None


@given(lists(WORDS), lists(WORDS, max_size=3))
def test_the_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    whole = "".join(pieces)
    sent, matched = filtered(pieces, stops)
    assert (sent, matched) == filtered([whole], stops)
    assert whole.startswith(sent + matched) if matched else sent == whole
    assert not any(stop in sent for stop in stops if stop)


def test_only_text_that_may_start_a_stop_is_held_back():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.add(piece) for piece in ("the E", "N", "TRY")] == ["the ", "", "ENTRY"]
