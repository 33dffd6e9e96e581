import re
import socket
import subprocess
import sys

from firstword.errors import InvalidRequest
from firstword.tools.chat.session import Counts, converse, describe_speed


def chat(target, typed):
    command = [sys.executable, "-m", "firstword", "chat", target]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=300)


def cached_counts(ended):
    assert ended.returncode == 0, ended.stderr
    return [int(n) for n in re.findall(r"first token .* (\d+) of \d+ prompt", ended.stdout)]


def test_a_local_chat_keeps_its_history_in_the_cache(small_model):
    ended = chat(small_model, "What is 2 + 2? Say only the number.\nAnd 3 + 3? Only the number.\n")
    first, second = cached_counts(ended)
    assert first == 0
    assert second > 30


def test_a_chat_with_a_dead_url_says_so():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        ended = chat(f"127.0.0.1:{bound.getsockname()[1]}", "Hi\n")
    assert ended.returncode == 1
    assert "Cannot reach" in ended.stderr


def test_a_refused_turn_is_dropped_and_a_reply_cannot_drive_the_terminal(monkeypatch, capsys):
    def partner(messages):
        asked.append([message["content"] for message in messages])
        if asked[-1][-1] == "too long":
            raise InvalidRequest("No room.")
        yield "\x1b[2Jyes"

    asked, typed = [], ["one", "too long", "two", "/new", "three"]
    monkeypatch.setattr("firstword.tools.chat.session._lines", lambda: iter(typed))
    converse(partner, "Be brief.")
    assert asked[2:] == [["Be brief.", "one", "\x1b[2Jyes", "two"], ["Be brief.", "three"]]
    assert "\x1b" not in capsys.readouterr().out


def test_pace_leaves_out_the_first_token():
    line = describe_speed([0.25, 0.5, 1.25], Counts(40, 30, 11))
    assert line == "first token 250 ms · 10 tokens/s · 30 of 40 prompt tokens cached"
