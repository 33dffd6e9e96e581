from hypothesis import given
from hypothesis import strategies as st

from firstword.tools.traffic.prose import Prose
from firstword.tools.traffic.workload import Passage

PROSE = Prose()


@given(sizes=st.lists(st.floats(0.1, 3000), min_size=1, max_size=30).filter(lambda s: sum(s) > 5))
def test_errors_in_length_do_not_add_up_over_passages(sizes):
    text = PROSE.write([Passage(str(index), size) for index, size in enumerate(sizes)], "salt")
    assert abs(PROSE.count(text) - sum(sizes)) <= 3


def test_a_key_gives_one_text_whose_start_only_the_salt_changes():
    def words(key, tokens, salt="salt"):
        return PROSE.write([Passage(key, tokens)], salt).split()

    assert words("a", 500)[:100] == words("a", 200)[:100]
    assert words("a", 200)[:4] != words("b", 200)[:4]
    assert words("a", 200)[:4] != words("a", 200, "other")[:4]
    assert words("a", 200)[4:] == words("a", 200, "other")[4:]
