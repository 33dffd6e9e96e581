import pytest
from tokenizers import Tokenizer, models

from firstword.serving.text.infill import find_infill
from firstword.serving.text.vocabulary import Vocabulary


def vocabulary_with(markers):
    tokenizer = Tokenizer(models.BPE({"a": 0, "?": 1}, [], unk_token="?"))
    tokenizer.add_special_tokens(markers)
    return Vocabulary(tokenizer)


@pytest.mark.parametrize(
    "expected",
    [
        ["<|fim_prefix|>", "before", "<|fim_suffix|>", "after", "<|fim_middle|>"],
        ["<fim_prefix>", "before", "<fim_suffix>", "after", "<fim_middle>"],
        ["[SUFFIX]", "after", "[PREFIX]", "before"],
    ],
)
def test_the_prompt_uses_the_tokens_that_the_model_has(expected):
    infill = find_infill(vocabulary_with(expected[::2]))
    assert infill.prompt("before", "after") == "".join(expected)


def test_a_model_without_them_has_no_such_prompt():
    assert find_infill(vocabulary_with(["<s>"])) is None
