"""The BOS token, with which some models' texts begin."""

from tokenizers import Tokenizer, processors


def start_token_of(tokenizer: Tokenizer) -> int | None:
    """Many models name a BOS and never use it, so this goes by what the tokenizer does."""
    sample = tokenizer.encode("a")
    return sample.ids[0] if len(sample) > 1 and sample.special_tokens_mask[0] else None


def bos_text_of(tokenizer: Tokenizer) -> str | None:
    token = start_token_of(tokenizer)
    return None if token is None else tokenizer.id_to_token(token)


def prepend_bos(tokenizer: Tokenizer, token: int) -> None:
    start = {"id": "start", "ids": [token], "tokens": [tokenizer.id_to_token(token)]}
    tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
