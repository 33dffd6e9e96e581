import pytest

from firstword.errors import FirstwordError
from firstword.tools.bench.figures import parse_number, parse_share


@pytest.mark.parametrize(
    ("text", "number"), [(" 30 ", 30), ("2.5", 2.5), ("2,5", 2.5), (".5", 0.5), ("1e-3", 0.001)]
)
def test_a_number_takes_either_decimal_mark_or_an_exponent(text, number):
    assert parse_number(text) == number


@pytest.mark.parametrize("text", ["", "1,000", "-1", "nan", "1e999", "9" * 400])
def test_an_ambiguous_or_unbounded_number_is_refused(text):
    with pytest.raises(FirstwordError, match="not a number"):
        parse_number(text)


@pytest.mark.parametrize("text", ["99.9%", "99,9 %", "0.999"])
def test_a_share_is_the_same_however_it_is_written(text):
    assert parse_share(text) == 0.999
