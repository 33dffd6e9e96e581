import pytest

from firstword.records.record import ServerTimings
from firstword.serving.engine.job import ReplySummary
from firstword.serving.server.cache_misses import Cause, MissFinder
from firstword.serving.text.chat import Conversation

RULES = "".join(f"Rule {name} is that you answer kindly and briefly. " for name in "ABCDEFGH")
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("search", "book")]


def chat(*contents, tools=()):
    roles = ["system", *["user", "assistant"] * len(contents)]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return Conversation(messages, tools=tools)


def miss(before, after, cached_tokens=0, scopes=("same", "same")):
    summary = ReplySummary(
        finish=None,
        matched_stop=None,
        prompt_tokens=200,
        cached_tokens=cached_tokens,
        output_tokens=1,
        timings=ServerTimings(ttft_ms=1),
        total_s=1,
    )
    finder = MissFinder()
    finder.explain(scopes[0], before, summary, arrival_s=0)
    return finder.explain(scopes[1], after, summary, arrival_s=10)


@pytest.mark.parametrize(
    ("before", "after", "cause", "character"),
    [
        ("Now: 14:05:09.", "Now: 14:05:31.", Cause.CLOCK, 11),
        ("It is Monday.", "It is Tuesday.", Cause.CLOCK, 6),
        ("Session 9f3ab2.", "Session 77c0de.", Cause.ID, 8),
        ("Be kind.", "Be nice.", Cause.EDIT, 3),
    ],
)
def test_a_change_at_the_top_is_placed_and_named(before, after, cause, character):
    found = miss(chat(f"{before} {RULES}", "Hi"), chat(f"{after} {RULES}", "Hi"))
    assert (found.cause, found.message, found.character) == (cause, 0, character)


def test_reordered_tools_are_told_from_changed_ones():
    before = chat(RULES, "Hi", tools=TOOLS)
    assert miss(before, chat(RULES, "Hi", tools=TOOLS[::-1])).cause is Cause.REORDERED_TOOLS
    assert miss(before, chat(RULES, "Hi", tools=TOOLS[:1])).cause is Cause.CHANGED_TOOLS


def test_trimmed_history():
    found = miss(chat("Hi", "One", "Two", RULES, "Four"), chat("Hi", RULES, "Four", "Five"))
    assert (found.cause, found.message) == (Cause.TRIMMED_HISTORY, 1)


def test_the_same_prompt_uncached_was_evicted():
    assert miss(chat(RULES, "Hi"), chat(RULES, "Hi")).cause is Cause.EVICTION


def test_a_new_question_after_a_cached_prefix_is_no_miss():
    assert miss(chat(RULES, "Hi"), chat(RULES, "What is new?"), cached_tokens=170) is None


def test_another_scopes_prompt_gives_no_hint():
    assert miss(chat(RULES, "Hi"), chat(RULES, "Hi"), scopes=("theirs", "mine")) is None
