import json

import pytest

from firstword.errors import FirstwordError
from firstword.serving.server.warm_file import read_warm_file

PROMPT = "You answer the café's phone.\nBe brief."
MESSAGE = {"role": "system", "content": PROMPT}


def prompts(path):
    return [[message["content"] for message in each.messages] for each in read_warm_file(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_one_prompt_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "agent.txt"
    path.write_bytes(f"{PROMPT}\n".replace("\n", "\r\n").encode(encoding))
    assert prompts(path) == [[PROMPT]]


@pytest.mark.parametrize("entry", [PROMPT, MESSAGE, {"model": "any", "messages": [MESSAGE]}])
def test_json_holds_prompts_messages_or_requests(tmp_path, entry):
    lines, array = tmp_path / "agents.jsonl", tmp_path / "agents.JSON"
    lines.write_text(f"{json.dumps(entry)}\n\n{json.dumps(entry)}")
    array.write_text(json.dumps([entry], indent=2))
    assert prompts(lines) == [[PROMPT], [PROMPT]]
    assert prompts(array) == [[PROMPT]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no prompt"), ('"one"\n{"messages": }', "line 2"), ('"one"\n7', "prompt 2")],
)
def test_a_bad_file_names_the_place(tmp_path, text, cause):
    path = tmp_path / "agents.jsonl"
    path.write_text(text)
    with pytest.raises(FirstwordError, match=cause):
        read_warm_file(path)
