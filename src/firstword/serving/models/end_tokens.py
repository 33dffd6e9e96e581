"""The tokens with which a reply ends."""

from collections.abc import Iterable

from tokenizers import Tokenizer


def end_tokens_of(tokenizer: Tokenizer, named: Iterable[int | None]) -> set[int | None]:
    """In Harmony, <|end|> only closes a channel, and the first releases did not name <|call|>."""
    harmony = {tokenizer.token_to_id(text) for text in ("<|call|>", "<|return|>")}
    if None in harmony:
        return set(named)
    return {*named, *harmony} - {tokenizer.token_to_id("<|end|>")}
