import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstword.tools.explain.audit.compression import compress

RULE = "Never promise a delivery date that the order does not show."
FACTS = [f"The {animal} sleeps in the barn." for animal in ("cow", "pig", "hen", "ram", "cat")]


def row(*texts, roles=("system", "user", "assistant", "user")):
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def texts(compressed, index=0):
    return [message["content"] for message in compressed.rows[index]["messages"]]


def tidied(text):
    return texts(compress([row(text, "Why?")]))[0]


def knows_its_animals(before, text):
    """A text is expected after one about the same animal. With no such lead, the hen is news."""
    if "question" in before:
        return 0 if before.split()[1] in text else 1
    return 9 if "hen" in text else 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Be   brief.  \n\n\n\nBe kind.", "Be brief.\n\nBe kind."),
        ("Be  brief. \r\n\r\n\r\nBe kind.", "Be brief.\r\n\r\nBe kind."),
        (
            'Data:\n{\n  "a  b": [1.50, 1e3],\n  "c": "\\" "\n}',
            'Data:\n{"a  b":[1.50,1e3],"c":"\\" "}',
        ),
        (f"{RULE} Be kind. {RULE}\nSmile.", f"{RULE} Be kind.\nSmile."),
        (f"{RULE}\n\nBe kind.\n\n{RULE}\n\nSmile.", f"{RULE}\n\nBe kind.\n\nSmile."),
    ],
)
def test_blanks_json_layout_and_repeats_go(text, expected):
    assert tidied(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        f'```json\n{{\n  "a":  1\n}}\n\n\n\n{RULE}\n\n{RULE}  \n```',
        'Run: ```py\nx  = "```"\n\n\n\ny  = 2\n```',
        "````\n```\na  b\n```\nc  d\n````",
        "~~~\nnever  closed\n\n\n\n",
        "def f():\n    x  = 1  \n\n\n\n    return  x",
        "<pre>a  b\n\n\n\nc</pre>",
        'Type `a  b`, or "c  d".',
        "name\t\tage\t\nAnn\t\t\t",
        "[1, 2 and so on",
        "A marker of ours, \ufdd40\ufdd6, and `code`.",
        "Examples:\nQ: Open?\nA: Yes, all day long.\n\nQ: Open?\nA: Yes, all day long.",
    ],
)
def test_code_quotes_tables_and_examples_stay(text):
    assert tidied(text) == text
    pruned = compress([row(text, "Why?")], 0.01, knows_its_animals)
    assert (texts(pruned)[0], pruned.diff) == (text, "")


_SCRAPS = st.lists(st.sampled_from([*FACTS, " ", "  ", "\n", "\n\n\n", "{", "}", "[1, 2]", "\t"]))


@given(_SCRAPS, _SCRAPS, _SCRAPS)
def test_a_code_block_survives_whatever_is_around_it(before, code, after):
    block = f"```\n{''.join(code)}\n```"
    rows = [row("", f"{''.join(before)}\n{block}\n{''.join(after)}\n\nWhere is the pig?")]
    assert block in texts(compress(rows, 0.1, knows_its_animals))[1]


def test_a_document_sent_twice_is_kept_once_but_a_question_or_a_log_line_is_not_a_repeat():
    log = "The disk refused the write.\n" * 3
    asked = "Could you tell me once more why the order was so late?"
    rows = [row("", f"{RULE}\n\n{asked}", "As  said.", f"{RULE}\n\n{log}\n{asked}")]
    assert texts(compress(rows))[1:] == [f"{RULE}\n\n{asked}", "As  said.", f"{log}\n{asked}"]


def test_only_messages_change_and_the_rows_given_do_not():
    parts = [{"type": "text", "text": "a   b", "cache_control": {"type": "a   b"}}]
    rows = [{"custom_id": "a   b", "body": {"model": "a   b", **row("x", parts)}}]
    given_text = json.dumps(rows)
    assert json.dumps(compress(rows).rows) == given_text.replace('"text": "a   b"', '"text": "a b"')
    assert json.dumps(rows) == given_text


def test_a_requests_own_context_keeps_what_bears_on_its_question():
    rows = [row("", f"{' '.join(FACTS)}\n\nWhere is the ram?")]
    assert texts(compress(rows, 0.2, knows_its_animals))[1] == f"{FACTS[3]}\n\nWhere is the ram?"
    assert texts(compress(rows, 0.6, knows_its_animals))[1].count("barn") == 3


def test_shared_text_comes_out_the_same_for_every_question():
    rows = [row("", f"{' '.join(FACTS)}\n\nWhere is the {animal}?") for animal in ("ram", "cow")]
    found = compress(rows, 0.2, knows_its_animals)
    assert [texts(found, index)[1].split("\n")[0] for index in (0, 1)] == [FACTS[2]] * 2


def test_the_diff_shows_a_shared_change_once():
    diff = compress([row("Be   brief.", str(number)) for number in range(3)]).diff
    name = "request 1, message 1 (system), and 2 more"
    assert diff == f"--- {name}\n+++ {name}\n@@ -1 +1 @@\n-Be   brief.\n+Be brief.\n"
