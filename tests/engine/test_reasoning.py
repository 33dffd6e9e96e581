"""Stops and budgets beside reasoning, with made-up tokens."""

from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstword.serving.engine.account import ReplyAccount
from firstword.serving.engine.job import Job
from firstword.serving.engine.output import OutputProcessor
from firstword.serving.engine.processor import Processor
from firstword.serving.engine.reasoning_budget import ReasoningBudget, ReasoningMasks
from firstword.serving.scheduling.request import Request
from firstword.serving.scheduling.scheduler import Progress
from firstword.serving.scheduling.step import Sample
from firstword.serving.scheduling.task import Finish, Task
from firstword.serving.text.chat import Conversation
from firstword.serving.text.detokenizer import Detokenizer
from firstword.serving.text.layout import MISTRAL_THINK, THINK, Layout
from firstword.serving.text.parser import Kind, ReplyParser
from firstword.serving.text.reasoning import ReasoningState
from firstword.serving.text.stops import StopFilter
from tests.text.templates import (
    ALWAYS_THINKING,
    HARMONY,
    chat_template,
    end_token,
    vocabulary,
    vocabulary_size,
)

SEVERAL_TOKENS, ONE_TOKEN = THINK, MISTRAL_THINK
ASKED = [{"role": "user", "content": "?"}]


def reply(text, stops, step_tokens, layout=None, detokenizer=None):
    tokens = vocabulary().encode(text)
    parser = ReplyParser(layout or Layout(reasoning=SEVERAL_TOKENS))
    detokenizer = detokenizer or Detokenizer(vocabulary(), starts_text=True)
    output = OutputProcessor(0, detokenizer, StopFilter(stops), parser, ReplyAccount(0))
    task = Task(0, Request(prompt=[1], max_tokens=len(tokens)), 1, group=0)
    for start in range(0, len(tokens), step_tokens):
        samples = [Sample(token, 0.0) for token in tokens[start : start + step_tokens]]
        finish = Finish.LENGTH if start + step_tokens >= len(tokens) else None
        if summary := output.advance(Progress(task, [], samples, finish), 0).summary:
            texts = parser.parts.text_of(Kind.REASONING), parser.parts.text_of(Kind.TEXT)
            return (*texts, summary.matched_stop), summary.reasoning_tokens
    pytest.fail("The reply never ended.")


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("<think>a. b</think>c. d", ["."], ("a. b", "c", ".")),
        ("<think>a\nb\n</think>\n\nc\nd", ["\n"], ("a\nb", "c", "\n")),
        ("<think>a</think>b<c", ["<", "think"], ("a", "b", "<")),
        ("<think>a</think>b", [">b"], ("a", "b", None)),
        ("<thin ice", ["thin"], ("", "<", "thin")),
        ("<th", ["t"], ("", "<", "t")),
        ("<think>a</th", ["<"], ("a</th", "", None)),
    ],
)
def test_a_stop_ends_only_the_answer_however_many_tokens_a_step_has(text, stops, expected):
    ((seen, _),) = {reply(text, stops, step_tokens) for step_tokens in (1, 2, 3, 99)}
    assert seen == expected


@cache
def shared_masks():
    shown = vocabulary().encode(ONE_TOKEN.opening + ONE_TOKEN.closing)
    return ReasoningMasks(vocabulary(), vocabulary_size(), {end_token()}, shown)


def budget(tokens, markers):
    return ReasoningBudget(
        tokens, ReasoningState.at_start(Layout(reasoning=markers)), shared_masks(), None
    )


def generate(constraint, wishes):
    """Each wish if it is allowed, and else the one token that is, or none."""
    tokens = []
    for wish in vocabulary().encode(wishes):
        while True:
            (mask,) = constraint.masks(())
            bits = -1 if mask is None else int.from_bytes(mask, "little")
            if not bits >> wish & 1 and bits.bit_count() > 1:
                break
            tokens.append(wish if bits >> wish & 1 else bits.bit_length() - 1)
            constraint.advance(tokens[-1:])
            if tokens[-1] == wish:
                break
    return tokens


@pytest.mark.parametrize(
    ("markers", "tokens", "wishes", "expected"),
    [
        (ONE_TOKEN, 2, "[THINK]a b c", "[THINK]a b[/THINK] c"),
        (ONE_TOKEN, 0, "[THINK]a", "[THINK][/THINK]a"),
        (ONE_TOKEN, 0, "a b", "a b"),
        (ONE_TOKEN, 5, "[THINK]a[/THINK]b c d e f g", "[THINK]a[/THINK]b c d e f g"),
        (ONE_TOKEN, 1, "[THINK]a\n<|im_end|>b<|im_end|>", "[THINK]a[/THINK]\nb<|im_end|>"),
        (ONE_TOKEN, 1, "[THINK]\U0001f9a9 b", "[THINK]\U0001f9a9[/THINK] b"),
        (SEVERAL_TOKENS, 2, "<think>a b c", "<think>a b</think> c"),
        (SEVERAL_TOKENS, 2, "<think>a</ c", "<think>a</think> c"),
    ],
)
def test_reasoning_is_closed_at_its_budget_and_an_answer_follows(markers, tokens, wishes, expected):
    assert vocabulary().spell(generate(budget(tokens, markers), wishes)).decode() == expected


@given(st.sampled_from([SEVERAL_TOKENS, ONE_TOKEN]), st.integers(0, 6), st.integers(0, 12))
def test_masks_past_drafts_are_those_of_one_token_at_a_time(markers, tokens, known):
    reply = generate(budget(tokens, markers), f"{markers.opening}a \U0001f9a9 c d e f")
    stepping, drafting, expected = budget(tokens, markers), budget(tokens, markers), []
    for token in reply:
        expected += stepping.masks(())
        stepping.advance([token])
    expected += stepping.masks(())
    known = min(known, len(reply))
    drafting.advance(reply[:known])
    assert drafting.masks(reply[known:]) == expected[known:]


def processor_for(source, ends="<|im_end|>"):
    architecture = SimpleNamespace(vocabulary_size=vocabulary_size())
    return Processor(
        checkpoint=SimpleNamespace(architecture=architecture, end_tokens=vocabulary().encode(ends)),
        vocabulary=vocabulary(),
        template=chat_template(source),
        context_tokens=99,
    )


def test_a_call_ends_a_reply_in_channels_and_the_end_of_a_message_does_not():
    ends = processor_for(HARMONY, "<|im_end|><|end|>").end_tokens
    assert ends == set(vocabulary().encode("<|im_end|><|call|>"))


def test_a_stop_is_not_looked_for_in_a_header():
    processor, job = processor_for(HARMONY), Job(prompt=Conversation(ASKED))
    layout = processor.layout(job, [])
    text = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>so a"
    for step_tokens in (1, 99):
        seen = reply(text, ["a"], step_tokens, layout, processor.detokenizer(job, layout))
        assert seen[0] == ("a", "so ", "a")


def test_reasoning_in_channels_cannot_go_on_past_its_budget():
    processor, job = processor_for(HARMONY), Job(prompt=Conversation(ASKED), reasoning_budget=1)
    layout = processor.layout(job, [])
    assert layout.needs_grammar
    held = processor.constraint(job, layout, processor.grammars.compile(layout))
    assert vocabulary().spell(generate(held, "<|channel|>analysis<|message|>a<|message|> b")) == (
        b"<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|> b"
    )


def test_thinking_is_switched_off_even_where_the_template_ignores_the_switch():
    processor = processor_for(ALWAYS_THINKING)

    def constraint(**options):
        job = Job(prompt=Conversation(ASKED, **options))
        return processor.constraint(
            job, processor.layout(job, processor.tokenize(job.prompt)), None
        )

    off = {"enable_thinking": False}
    assert vocabulary().spell(generate(constraint(variables=off), "a")) == b"[/THINK]a"
    assert constraint() is constraint(implied=off) is None
