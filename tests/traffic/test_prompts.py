import itertools
import json

import pytest

from firstword.errors import FirstwordError
from firstword.tools.traffic.prompts import read_prompts

ONE, TWO = "Why, though?", 'Say "é"; twice'


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def asking(content, *after):
    return {"messages": [{"role": "user", "content": content}, *after]}


def shared(text):
    return {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No."}]}


SAVED = {
    "lines.txt": f"{ONE}\n\n  {TWO}\n",
    "requests.jsonl": lines(asking(ONE), asking([{"type": "text", "text": TWO}])),
    "batch.jsonl": lines({"custom_id": "1", "body": asking(ONE)}, {"body": {"input": TWO}}),
    "answered.jsonl": lines(asking(ONE, {"role": "assistant", "content": "No."}), {"Prompt": TWO}),
    "sharegpt.json": json.dumps([shared(ONE), shared(TWO)], indent=2),
    "strings.json": json.dumps([ONE, TWO]),
    "table.csv": f'Our prompts\nId;Prompt\n1;{ONE}\n;\n2;"Say ""é""; twice"\n',
    "column.csv": f'question\n"{ONE}"\n"Say ""é""; twice"\n',
}


@pytest.fixture
def read(tmp_path):
    def read_file(name, text):
        (path := tmp_path / name).write_text(text)
        workload = read_prompts(path, salted=False)
        turns = (turn for each in workload.conversations() for turn in each.turns)
        return list(itertools.islice(turns, workload.requests))

    return read_file


def texts_of(turn):
    return [(message.role, "".join(message.parts)) for message in turn.messages]


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_prompts(read, name):
    assert list(map(texts_of, read(name, SAVED[name]))) == [[("user", ONE)], [("user", TWO)]]


def test_a_table_may_give_a_system_prompt_a_limit_and_several_lines(read):
    [turn] = read("a.csv", 'System,Prompt,Max tokens\nBe brief.,"One\r\nTwo",9\n')
    assert texts_of(turn) == [("system", "Be brief."), ("user", "One\nTwo")]
    assert turn.output_tokens == 9


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines(asking(ONE) | {"temperature": "0.5"})),
        ("a.csv", "Prompt;Temperature;Tools\nHello;0,5;none\n"),
    ],
)
def test_a_setting_is_sent_as_a_number_however_it_was_saved(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    assert next(read_prompts(path).conversations()).options == {"temperature": 0.5}


def test_a_list_of_turns_is_one_conversation(read):
    assert len(read("a.jsonl", lines({"turns": [ONE, TWO]}))) == 2


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", lines(asking(ONE), {"id": 2}), 'line 2: it has no "messages"'),
        ("a.jsonl", lines(asking([{"type": "image_url"}])), "not text"),
        ("a.jsonl", lines(asking(ONE) | {"max_tokens": "lots"}), "line 1: .max_tokens"),
        ("a.jsonl", lines(asking(ONE) | {"tools": [3]}), "not a list of functions"),
        ("a.jsonl", lines(asking(ONE) | {"top_p": "n/a"}), "line 1: .top_p. is 'n/a'"),
        ("a.jsonl", "hello\n", "not JSON"),
        ("a.json", json.dumps([shared(ONE), {"conversations": 3}], indent=1), "line 14"),
        ("a.csv", "id,words\n1,hello\n", "no header row with a column named prompt"),
        ("a.csv", 'prompt\n"never closed\nnext\n', "line 2: bad quoting"),
        ("a.txt", " \n", "is empty"),
    ],
)
def test_what_cannot_be_sent_is_named_with_its_line(read, name, text, cause):
    with pytest.raises(FirstwordError, match=cause):
        read(name, text)
