import json

from hypothesis import given
from hypothesis import strategies as st

from firstword.serving.server.tools import CustomInput


@given(
    st.text('a"\\\n:é😀u') | st.text(), st.booleans(), st.sampled_from([None, 2]), st.integers(1, 9)
)
def test_a_custom_tool_s_text_comes_out_whole_however_it_was_cut(text, escaped, indent, size):
    arguments, unwrapped = (
        json.dumps({"input": text}, ensure_ascii=escaped, indent=indent),
        CustomInput(),
    )
    pieces = [unwrapped.add(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(pieces) == text


def test_half_a_surrogate_pair_is_replaced():
    assert CustomInput().add(r'{"input": "a\ud83db\ude00\ud83d\n"}') == "a?b??\n"
