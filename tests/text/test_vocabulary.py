import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, processors

from firstword.errors import InvalidRequest
from firstword.serving.text.vocabulary import Vocabulary
from tests.models.toy_tokenizers import (
    END,
    END_OF_TURN,
    KINDS,
    MARKERS,
    START,
    byte_level,
    sentencepiece,
)


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    """A tokenizer as it was published, and our vocabulary over another copy of it."""
    return KINDS[request.param](), Vocabulary(KINDS[request.param]())


@given(st.lists(st.text(max_size=5) | st.sampled_from([*MARKERS, " the "])).map("".join))
def test_tokens_are_those_of_the_models_own_tokenizer(pair, text):
    tokenizer, vocabulary = pair
    assert vocabulary.encode(text) == tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("text", ["", "the", "<s>", "<s>the", "<s> the"])
def test_a_raw_prompt_has_exactly_one_bos(pair, text):
    tokens = pair[1].encode(text, add_start=True)
    assert tokens[0] == START not in tokens[1:]


def test_a_prompt_is_never_closed_with_an_end_token():
    tokenizer = byte_level()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", END)]
    )
    vocabulary = Vocabulary(tokenizer)
    assert vocabulary.encode("the", add_start=True) == vocabulary.encode("the")


def test_a_tokenizers_own_truncation_is_undone():
    tokenizer = byte_level()
    tokenizer.enable_truncation(4)
    assert len(Vocabulary(tokenizer).encode("~" * 20)) == 20


@given(st.lists(st.sampled_from([*MARKERS, "<", "|", ">", "s", "end"])).map("".join))
def test_disguised_markers_stay_text_beside_real_ones(pair, words):
    vocabulary = pair[1]
    *tokens, last = vocabulary.encode(vocabulary.escape(f"a{words}") + "<|end|>")
    assert last == END_OF_TURN
    assert not any(map(vocabulary.is_control, tokens))
    assert vocabulary.spell(tokens).decode().strip() == f"a{words}"


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("marker", ["<|turn|>", "<\uff5cUser\uff5c>"])
def test_a_marker_cannot_be_forged_however_the_tokenizer_flags_it(marker, special):
    tokenizer = byte_level()
    tokenizer.add_tokens([AddedToken(marker, special=special, normalized=True)])
    vocabulary, token = Vocabulary(tokenizer), tokenizer.token_to_id(marker)
    assert vocabulary.encode(marker) == [token]
    assert token not in vocabulary.encode(vocabulary.escape(marker))
    assert vocabulary.is_control(token) == special


def test_runs_of_spaces_that_were_added_as_tokens_are_spelled_as_spaces():
    tokenizer = sentencepiece("none")
    tokenizer.add_tokens([AddedToken("\u2581" * 4, normalized=False)])
    assert Vocabulary(tokenizer).bytes_of(tokenizer.token_to_id("\u2581" * 4)) == b"    "


def test_a_token_that_only_pads_the_model_has_no_text(pair):
    assert pair[1].bytes_of(100_000) == b""


def test_a_lone_surrogate_is_refused(pair):
    with pytest.raises(InvalidRequest, match="lone surrogate"):
        pair[1].encode("a\ud800")
