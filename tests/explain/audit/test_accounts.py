import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from firstword.serving.server.cache_misses import Cause
from firstword.tools.explain.audit.accounts import Auditor, Pricing
from firstword.tools.explain.audit.parts import PromptPart
from firstword.tools.explain.audit.requests import AuditedRequest, MessageText, read_prompt_file
from firstword.tools.explain.audit.tidying import Waste

PRICING = Pricing(lambda start, end: 2.0 * (end - start), input_price=10e6, cached_price=1e6)


def words(stem, count):
    return " ".join(f"{stem}{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(count)) + "."


def request(system, *turns, tools=()):
    message = (
        MessageText(("user", "assistant")[index % 2], text) for index, text in enumerate(turns)
    )
    return AuditedRequest((MessageText("system", system), *message), tuple(tools))


def audit(*requests):
    """A word is a token here, and takes 2 ms. It costs 10, or 1 if it is cached."""
    texts = (text for each in requests for text in (*each.tools, *(m.text for m in each.messages)))
    known = dict.fromkeys(["?", *(word for text in texts for word in text.split())])
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(known)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Auditor(requests, tokenizer, PRICING).audit()


def tokens_by_part(found):
    return {part.part: round(part.cold.tokens, 6) for part in found.parts}


def test_each_part_is_counted_apart():
    system = f"{words('Rule', 10)}\n\nExamples:\n{words('Case', 19)}\n\nStyle:\n{words('Be', 4)}"
    last = f"{words('Doc', 100)}\n\nWhat is it?"
    found = audit(request(system, "Hello there", "Hi", last, tools=[words("Tool", 30)]))
    assert tokens_by_part(found) == {
        PromptPart.SYSTEM: 15,
        PromptPart.TOOLS: 30,
        PromptPart.EXAMPLES: 20,
        PromptPart.HISTORY: 3,
        PromptPart.CONTEXT: 100,
        PromptPart.QUESTION: 3,
    }
    assert (found.total.cold.ms, found.total.cold.money) == (342, 1710)


def test_turns_that_open_different_questions_are_examples_and_a_growing_chat_is_history():
    shots = audit(*(request("S", "One?", "Yes.", asked) for asked in ("Two?", "Three?")))
    chat = audit(request("S", "A?", "B.", "C?"), request("S", "A?", "B.", "C?", "D.", "E?"))
    assert tokens_by_part(shots) == {
        PromptPart.SYSTEM: 1,
        PromptPart.EXAMPLES: 2,
        PromptPart.QUESTION: 1,
    }
    assert tokens_by_part(chat) == {
        PromptPart.SYSTEM: 1,
        PromptPart.HISTORY: 3,
        PromptPart.QUESTION: 1,
    }
    assert chat.breaks == []


def test_a_shared_prefix_is_paid_for_once():
    found = audit(*(request(words("Rule", 100), f"Q{n}?") for n in range(4)))
    system = found.parts[0].warm
    assert (system.tokens, system.ms, system.money) == (25, 50, (1000 + 3 * 100) / 4)
    assert (found.breaks, found.waste) == ([], {})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("It is 10:4{}.", Cause.CLOCK),
        ("Today is 2025-03-1{}.", Cause.CLOCK),
        ("Session f3a9-{}c.", Cause.ID),
        ("The customer is called {}.", Cause.EDIT),
    ],
)
def test_the_saving_is_what_moving_the_changing_text_really_saves(line, cause):
    rules, lines = words("Rule", 200), [line.format(n) for n in range(5)]
    before = audit(*(request(f"Hello.\n{each}\n{rules}", f"Q{each[-3:]}?") for each in lines))
    after = audit(*(request(f"Hello.\n{rules}\n{each}", f"Q{each[-3:]}?") for each in lines))
    [found] = before.breaks
    assert (found.cause, found.part, found.example, found.requests) == (
        cause,
        PromptPart.SYSTEM,
        lines[1],
        4,
    )
    assert found.saving.ms == pytest.approx(before.total.warm.ms - after.total.warm.ms)
    assert found.saving.money == pytest.approx(before.total.warm.money - after.total.warm.money)
    assert after.breaks == []


def test_each_of_two_breaks_is_charged_for_the_text_up_to_the_next():
    systems = (f"At 9:0{n}.\n{words('A', 40)}\nUser u-77{n}.\n{words('B', 60)}" for n in range(2))
    found = audit(*(request(system, f"Q{n}?") for n, system in enumerate(systems)))
    assert [(b.cause, b.saving.tokens) for b in found.breaks] == [(Cause.ID, 30), (Cause.CLOCK, 20)]


def test_reordered_tools_and_trimmed_history_are_named():
    tools, turns = [words("T", 20), words("U", 20)], [words(stem, 30) for stem in "ABCDEFG"]
    shuffled = audit(request("S", "A?", tools=tools), request("S", "B?", tools=tools[::-1]))
    trimmed = audit(request("S", *turns[:5]), request("S", *turns[2:]))
    assert [(b.cause, b.saving.tokens) for b in shuffled.breaks] == [(Cause.REORDERED_TOOLS, 20.5)]
    assert [(b.cause, b.saving.tokens) for b in trimmed.breaks] == [(Cause.TRIMMED_HISTORY, 45)]


def test_padding_is_counted_by_kind():
    found = audit(request(f'{words("R", 12)}\n\n{words("R", 12)}\n\n{{ "a": 1 }}', "Q?"))
    assert {kind: cost.tokens for kind, cost in found.waste.items()} == {
        Waste.JSON_LAYOUT: 3,
        Waste.REPEATS: 12,
    }


def test_a_recorded_dialogue_is_a_request_a_turn_with_its_replies(tmp_path):
    message = [("system", "S"), ("human", "A?"), ("gpt", "B."), ("human", "C?"), ("gpt", "D.")]
    dialogue = {"conversations": [{"from": role, "value": text} for role, text in message]}
    (path := tmp_path / "chats.json").write_text(json.dumps([dialogue], indent=2))
    assert read_prompt_file(path).requests == [request("S", "A?"), request("S", "A?", "B.", "C?")]
