"""Compiles a reply's layout for llguidance, and remembers the latest."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cache, partial
from time import thread_time
from typing import TYPE_CHECKING, TypeVar

from firstword.errors import InvalidRequest
from firstword.serving.text import cancellation
from firstword.serving.text.grammar import MOST_READING_S, TOO_COMPLEX, LayoutGrammar
from firstword.serving.text.layout import Layout, OutputConstraints, Schema
from firstword.serving.text.matcher import GrammarMatcher, Matchers
from firstword.serving.text.schemas.subschemas import TooComplex, check_limits, refusal, size_bytes
from firstword.serving.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

__all__ = ["GrammarCompiler", "GrammarMatcher"]

T = TypeVar("T")

MOST_SCHEMA_BYTES = 2**20
# Every choice has its own lexer, which grows with the grammar and with each state that it meets.
MOST_BYTES_OF_ALL_CHOICES = 8 * 2**20
_LEXER_STATES_OF_ALL_CHOICES = 400_000
# A grammar holds memory in step with the CPU time that it took, at up to about 150 MB a second.
_REMEMBERED_GRAMMARS, _REMEMBERED_CPU_S = 16, 1.0
_STACK_BYTES = 256 * 2**20  # Address space. Pages are taken only as deep as a compilation goes.


_GrammarKey = tuple[str, str, int]  # A layout's repr, a partition and a number of choices.


class GrammarCompiler:
    """Not for the event loop's thread: the first call indexes every token."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], shown: Collection[int]
    ) -> None:
        """`shown` are the control tokens that a reply spells out. Grammars see them so too."""
        self._vocabulary, self._size = vocabulary, size
        self._end_tokens, self._shown = end_tokens, shown
        self._remembered: dict[_GrammarKey, tuple[GrammarMatcher, float]] = {}  # With CPU time.
        self._remembering = threading.Lock()
        self._indexed: LLTokenizer | None = None
        self._indexing, self._sizing_stack = threading.Lock(), threading.Lock()

    def compile(self, layout: Layout, partition: str = "", choices: int = 1) -> GrammarMatcher:
        """A grammar is remembered within its partition, so that timing betrays it to no other.

        `choices` is how many copies of the result will be made. They share its limits.
        """
        constraints = layout.constraints
        matcher = self._recall_or_compile(layout, partition, choices)
        written = layout.written if constraints.is_free else layout.written.lstrip()
        if not written:
            return matcher
        if not matcher.resume(self._tokenizer().tokenize_str(written)):
            raise InvalidRequest(
                "The message to continue does not start as its schema or its tools require.",
                param="messages",
            )
        if constraints.answer and not matcher.matchers and not {"{", "["} & set(written):
            # It only leads up to the JSON, as "Here it is:" or a code fence does.
            afresh = Layout(OutputConstraints(answer=constraints.answer))
            return self.compile(afresh, partition, choices)
        return matcher

    def _recall_or_compile(self, layout: Layout, partition: str, choices: int) -> GrammarMatcher:
        written = layout.written and "..."  # Only that there is some.
        layout = replace(layout, constraints=_within_limits(layout.constraints), written=written)
        key = repr(layout), partition, choices

        def compile_timed() -> tuple[GrammarMatcher, float]:
            started_s = thread_time()
            return self._with_fallbacks(layout, choices), thread_time() - started_s

        self._tokenizer()
        matcher, cpu_s = self._remembered.get(key) or self._on_deep_stack(compile_timed)
        if cpu_s > _REMEMBERED_CPU_S:
            return matcher
        with self._remembering:
            remembered = self._remembered
            remembered.pop(key, None)
            remembered[key] = matcher, cpu_s
            while len(remembered) > _REMEMBERED_GRAMMARS or (
                sum(cost_s for _, cost_s in remembered.values()) > _REMEMBERED_CPU_S
            ):
                del remembered[next(iter(remembered))]
        return matcher.copy()

    def _with_fallbacks(self, layout: Layout, choices: int) -> GrammarMatcher:
        grammar = LayoutGrammar(layout)
        lenient = [rule for rule, (_, schema) in grammar.schemas.items() if not schema.strict]
        strict = [owner for owner, schema in grammar.schemas.values() if schema.strict]
        others = f" or of {len(strict) - 1} more" if strict[1:] else ""
        too_hard = refusal(f"that of {strict[0] if strict else 'a tool'}{others}", TOO_COMPLEX)
        may_go_free = not strict and not layout.constraints.must_call

        def attempt(write: Callable[[], list[str]]) -> Matchers:
            cancellation.check()
            try:
                return self._matchers(write(), choices)
            except TooComplex:
                return []

        matchers = attempt(grammar.write)
        if not matchers and len(grammar.schemas) > 1:
            at_fault, deadline_s = [], thread_time() + MOST_READING_S
            for rule, (owner, schema) in grammar.schemas.items():
                if thread_time() < deadline_s and not attempt(partial(grammar.write_alone, rule)):
                    if schema.strict:
                        raise refusal(f"that of {owner}", TOO_COMPLEX)
                    at_fault.append(rule)
            matchers = attempt(partial(grammar.write, at_fault)) if at_fault else []
        if not matchers and lenient:
            matchers = attempt(partial(grammar.write, lenient))
        if not matchers and not may_go_free:
            raise too_hard

        @cache
        def compile_loosened() -> Matchers:
            with suppress(InvalidRequest):  # A strict schema may meet the time limit only now.
                return attempt(partial(LayoutGrammar(layout).write, lenient)) or matchers
            return matchers

        def loosened() -> Matchers:
            return [matcher.deep_copy() for matcher in self._on_deep_stack(compile_loosened)]

        fallbacks: list[Callable[[], Matchers]] = [loosened] if lenient else []
        if may_go_free:
            fallbacks.append(list)
        return GrammarMatcher(
            matchers=matchers,
            fallbacks=fallbacks,
            too_hard=too_hard,
            end_tokens=self._end_tokens,
            mask_bytes=-(-self._size // 32) * 4,
        )

    def _matchers(self, copies: list[str], choices: int) -> Matchers:
        from llguidance import LLMatcher, LLParserLimits

        if sum(map(len, copies)) * choices > MOST_BYTES_OF_ALL_CHOICES:
            raise TooComplex
        limits = LLParserLimits(
            verbose_errors=False,
            max_items_in_row=10_000,
            max_grammar_size=200_000,
            max_lexer_states=_LEXER_STATES_OF_ALL_CHOICES // max(choices, 2),
        )
        matchers = []
        for text in copies:
            matchers.append(LLMatcher(self._tokenizer(), text, log_level=0, limits=limits))
            matchers[-1].compute_bitmask()  # Some faults show only now.
            if matchers[-1].is_error():
                raise TooComplex
        return matchers

    def _on_deep_stack(self, work: Callable[[], T]) -> T:
        """llguidance recurses through a grammar's rules, and an overflow would end the process."""
        with ThreadPoolExecutor(1, "grammar-compiler") as thread:
            with self._sizing_stack:
                usual_bytes = threading.stack_size(_STACK_BYTES)
                try:
                    result = thread.submit(copy_context().run, work)
                finally:
                    threading.stack_size(usual_bytes)
            return result.result()

    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._end_tokens:
            raise InvalidRequest("This model names no end token, so no grammar can end its reply.")
        with self._indexing:
            if self._indexed is None:
                tokens = _Tokens(self._vocabulary, self._size, self._end_tokens, self._shown)
                ends = sorted(self._end_tokens)
                self._indexed = LLTokenizer(TokenizerWrapper(tokens), eos_token=ends)
        return self._indexed


def _within_limits(constraints: OutputConstraints) -> OutputConstraints:
    """Refuses strict schemas that are past a limit, and loosens the others that find no room."""
    room_bytes = MOST_SCHEMA_BYTES - sum(size_bytes(s) for s in constraints.schemas if s.strict)
    if room_bytes < 0:
        raise InvalidRequest(
            f"The strict schemas are past the limit of {MOST_SCHEMA_BYTES:,} bytes together."
        )

    def fitted(schema: Schema, owner: str) -> Schema:
        nonlocal room_bytes
        if schema.strict:
            check_limits(schema.definition, owner)
        elif (needed_bytes := size_bytes(schema)) <= room_bytes:
            room_bytes -= needed_bytes
        else:
            return schema.loosened()
        return schema

    answer, functions = constraints.answer, constraints.functions
    return replace(
        constraints,
        answer=answer and fitted(answer, "the response format"),
        functions=functions and {n: fitted(s, f"the tool {n}") for n, s in functions.items()},
    )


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
