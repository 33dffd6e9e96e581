import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstword.serving.text.detokenizer import Detokenizer
from firstword.serving.text.vocabulary import Vocabulary
from tests.models.toy_tokenizers import END, KINDS, START

# SentencePiece cannot tell its own sign for a space from a space, and U+FDD0 disguises markers.
LETTERS = st.characters(codec="utf-8", exclude_characters="\u2581\ufdd0<")
TEXTS = st.lists(st.text(LETTERS, max_size=4) | st.sampled_from([" ", "the", "\n"])).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return KINDS[request.param]()


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer)


def stream(vocabulary, tokens, *, starts_text=True):
    detokenizer = Detokenizer(vocabulary, starts_text=starts_text)
    return [*map(detokenizer.add, tokens), detokenizer.finish()]


@given(TEXTS)
def test_the_joined_stream_is_what_the_models_own_decoder_gives(tokenizer, vocabulary, text):
    tokens = vocabulary.encode(text)
    assert "".join(stream(vocabulary, tokens)) == tokenizer.decode(tokens)


def test_the_rest_of_a_prompt_keeps_its_leading_space(vocabulary):
    prompt, whole = vocabulary.encode("The first"), vocabulary.encode("The first word")
    assert "".join(stream(vocabulary, whole[len(prompt) :], starts_text=False)) == " word"


def test_control_tokens_are_silent_and_leave_the_leading_space_to_be_dropped(vocabulary):
    assert "".join(stream(vocabulary, [START, *vocabulary.encode("the word"), END])) == "the word"


def test_a_character_split_over_tokens_arrives_whole(vocabulary):
    assert stream(vocabulary, vocabulary.encode("a\U0001f600"))[-5:] == [
        *3 * [""],
        "\U0001f600",
        "",
    ]


def test_a_reply_that_ends_inside_a_character_ends_cleanly(vocabulary):
    assert "".join(stream(vocabulary, vocabulary.encode("a\U0001f600")[:-1])) == "a\ufffd"


@given(st.lists(st.integers(5, 329)))
def test_any_tokens_at_all_stream_as_their_bytes_decode(vocabulary, tokens):
    joined = "".join(stream(vocabulary, tokens, starts_text=False))
    assert joined == vocabulary.spell(tokens).decode(errors="replace")
