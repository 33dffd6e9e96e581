import pytest

from firstword.errors import FirstwordError
from firstword.units import parse_duration_s


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("800ms", 0.8),
        ("0.8s", 0.8),
        ("0,8 s", 0.8),
        ("0,800\u00a0s", 0.8),
        (" .5 Seconds ", 0.5),
        ("10m", 600),
        ("1h 30min", 5400),
        ("250µs", 0.00025),
        ("0s", 0),
    ],
)
def test_durations_read_as_people_type_them(text, seconds):
    assert parse_duration_s(text) == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("800", "no unit"),
        ("1,500ms", "1500ms or 1.500ms"),
        *[(text, "not a duration") for text in ("", "soon", "-1s", "1s 5", "nan s", "3 weeks")],
    ],
)
def test_what_is_not_one_clear_duration_is_refused(text, cause):
    with pytest.raises(FirstwordError, match=cause):
        parse_duration_s(text)
