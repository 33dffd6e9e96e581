"""Holds a reply to its grammar, token by token, with llguidance."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING

from firstword.errors import InvalidRequest
from firstword.serving.text.grammar import write_grammar
from firstword.serving.text.layout import Layout
from firstword.serving.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MOST_GRAMMAR_BYTES = 2**20
_REMEMBERED_GRAMMARS = 16


class GrammarMatcher:
    """One reply's place in its grammar. A mask usually takes microseconds, but can take seconds."""

    def __init__(self, matcher: "LLMatcher", end_tokens: Collection[int]) -> None:
        self._matcher, self._end_tokens = matcher, end_tokens

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._end_tokens)

    @property
    def failure(self) -> InvalidRequest | None:
        """A grammar can prove too hard only once it is in use. It then allows only the end."""
        return _refusal(self._matcher) if self._matcher.is_error() else None

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        """The mask for the next token, then one after each draft, up to the first forbidden one."""
        masks: list[bytes | None] = [self._matcher.compute_bitmask()]
        for draft in takewhile(lambda token: token not in self._end_tokens, drafts):
            if not _allows(masks[-1], draft) or not self._matcher.consume_token(draft):
                break
            masks.append(self._matcher.compute_bitmask())
        if len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
        return masks

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if token not in self._end_tokens:  # One comes here only under `ignore_eos`.
                self._matcher.consume_token(token)


class GrammarCompiler:
    """Not for the event loop's thread: the first call indexes every token."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], shown: Collection[int]
    ) -> None:
        """`shown` are the control tokens that a reply spells out. Grammars see them so too."""
        self._vocabulary, self._size = vocabulary, size
        self._end_tokens, self._shown = end_tokens, shown
        self._remembered = lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    def compile(self, layout: Layout, partition: str = "") -> GrammarMatcher:
        """A grammar is remembered within its partition, so that timing betrays it to no other."""
        matcher = self._compiled(layout, partition)
        constraints = layout.constraints
        written = layout.written if constraints.is_free else layout.written.lstrip()
        if written and not matcher.consume_tokens(self._tokenizer.tokenize_str(written)):
            if constraints.must_call or any(schema.strict for schema in constraints.schemas):
                raise InvalidRequest(
                    "The message to continue does not start as the schema or the tools require.",
                    param="messages",
                )
            matcher = self._remembered("start: /(?s:.*)/", partition).deep_copy()
        return GrammarMatcher(matcher, self._end_tokens)

    def _compiled(self, layout: Layout, partition: str) -> "LLMatcher":
        matcher = self._remembered(write_grammar(layout), partition)
        if matcher.is_error():
            matcher = self._remembered(write_grammar(layout, patterns=False), partition)
        if matcher.is_error():
            raise _refusal(matcher)
        return matcher.deep_copy()

    def _compile(self, grammar: str, _partition: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        if len(grammar) > MOST_GRAMMAR_BYTES:
            raise InvalidRequest(
                f"The schemas are past the limit of {MOST_GRAMMAR_BYTES:,} bytes together."
            )
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now.
        return matcher

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._end_tokens:
            raise InvalidRequest("This model names no end token, so no grammar can end its reply.")
        tokens = _Tokens(self._vocabulary, self._size, self._end_tokens, self._shown)
        return LLTokenizer(TokenizerWrapper(tokens), eos_token=sorted(self._end_tokens))


class _Tokens:
    """A vocabulary as llguidance's `TokenizerWrapper` takes it."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], shown: Collection[int]
    ) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id, self.bos_token_id = min(end_tokens), None
        self.tokens = [vocabulary.bytes_of(token) for token in range(size)]
        hidden = {token for token in range(size) if vocabulary.is_control(token)}
        self._hidden = hidden.difference(shown).union(end_tokens)
        self.special_token_ids = sorted(self._hidden)
        self._letters = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        """Tokens for text that the grammar forces. They spell it exactly, with no space added."""
        wanted = text.encode() if isinstance(text, str) else text
        for lead in ("", "\n"):
            tokens = self._vocabulary.encode(lead + wanted.decode(errors="replace"))
            while len(self._vocabulary.spell(tokens)) > len(wanted) and lead:
                del tokens[0]
            if self._vocabulary.spell(tokens) == wanted and self._hidden.isdisjoint(tokens):
                return tokens
        return [self._letters[byte] for byte in wanted if byte in self._letters]


def _allows(mask: bytes | None, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def _refusal(matcher: "LLMatcher") -> InvalidRequest:
    """llguidance's message goes on to quote the grammar, which the caller has never seen."""
    cause = re.split(r"\n +\d+ \| ", matcher.get_error())[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    cause = " ".join(cause.split())[:300].rstrip(".")
    return InvalidRequest(f"The schema cannot be enforced: {cause}.", code="invalid_schema")
