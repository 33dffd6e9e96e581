"""Counts the right tool calls of Firstword and of llama.cpp, with and without thinking.

The 40 requests of tool_calls.json are model-written. A reply is right if it makes exactly the calls
that are listed, in any order. Strings are compared without case and outer blanks. In place of a
value, {"$has": [...]} lists what a string must contain, and {"$optional": [...]} lets an argument
be left out, or be one of those values, or any if none is listed.

    python -m benchmarks.tool_calls HuggingFaceTB/SmolLM3-3B
"""

import asyncio
import json
import re
import shlex
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import permutations
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import typer
from huggingface_hub import snapshot_download

from benchmarks.peers import DEFAULT_FOLDER, Peers
from benchmarks.servers import firstword, named_command, running

Json = dict[str, Any]

OURS, LLAMA_CPP = "Firstword", "llama.cpp"
OUTCOMES = RIGHT, RIGHT_IN_TEXT, WRONG, CUT_OFF, FAILED = (
    "right",
    "right, but left in the text",
    "wrong",
    "cut off",
    "failed",
)
_CALL_IN_TEXT = re.compile(r"<\|?tool_call\|?>\s*")
# SmolLM3's template lists tools, and drops the calls of a message. llama-server then neither parses
# calls nor holds them to a grammar, and loses them from history. This goes before such a template.
_CALLS_IN_CONTENT = r"""
{%- set rewritten = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- set rewritten.text = message.content or '' -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set rewritten.text = rewritten.text ~ ('\n' if rewritten.text else '')
      ~ '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": '
      ~ (call.function.arguments | tojson) ~ '}\n</tool_call>' -%}
  {%- endfor -%}
  {%- if message.reasoning_content -%}
    {%- set rewritten.text = '<think>\n' ~ message.reasoning_content ~ '\n</think>\n'
      ~ rewritten.text -%}
  {%- endif -%}
  {%- set turn = {'role': message.role, 'content': rewritten.text} -%}
  {%- set rewritten.messages = rewritten.messages + [turn] -%}
{%- endfor -%}
{%- set messages = rewritten.messages -%}
{%- set xml_tools = tools -%}
"""


def load_requests() -> list[Json]:
    data = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
    tools = {
        name: {"type": "function", "function": {"name": name, **tool}}
        for name, tool in data["tools"].items()
    }
    return [each | {"tools": [tools[name] for name in each["tools"]]} for each in data["requests"]]


def fits(value: Any, right: Any) -> bool:
    match right:
        case {"$has": words}:
            return isinstance(value, str) and all(word.lower() in value.lower() for word in words)
        case {"$optional": values}:
            return value is None or not values or any(fits(value, each) for each in values)
        case dict():
            is_within = isinstance(value, dict) and value.keys() <= right.keys()
            return is_within and all(fits(value.get(key), each) for key, each in right.items())
        case list():
            is_as_long = isinstance(value, list) and len(value) == len(right)
            return is_as_long and any(all(map(fits, value, each)) for each in permutations(right))
        case str():
            return isinstance(value, str) and value.strip().lower() == right.lower()
    return bool(value == right) and isinstance(value, bool) == isinstance(right, bool)


def calls_in_text(text: str) -> list[Any]:
    """Those that a server has not parsed. What is not JSON counts as a call that is wrong."""
    calls: list[Any] = []
    for piece in _CALL_IN_TEXT.split(text.rpartition("</think>")[2])[1:]:
        written = piece
        with suppress(ValueError):
            written, _ = json.JSONDecoder().raw_decode(piece)
        calls += written if isinstance(written, list) else [written]
    return calls


def judge(choice: Json, right: list[Json]) -> str:
    message = choice["message"]
    if choice["finish_reason"] == "length":
        return CUT_OFF
    try:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        parsed = [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions]
    except ValueError:
        return WRONG
    unparsed = calls_in_text(message.get("content") or "")
    if not fits(parsed + unparsed, right):
        return WRONG
    return RIGHT_IN_TEXT if unparsed else RIGHT


async def outcomes(
    url: str, requests: list[Json], options: Json, at_once: int, label: str
) -> Counter[str]:
    """Each reply goes to standard error."""
    seats = asyncio.Semaphore(at_once)

    async def ask(session: aiohttp.ClientSession, request: Json) -> str:
        body = {"messages": request["messages"], "tools": request["tools"], **options}
        try:
            async with seats, session.post("/v1/chat/completions", json=body) as response:
                reply = await response.json()
            outcome = judge(reply["choices"][0], request["calls"]) if response.ok else FAILED
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
            outcome, reply = FAILED, repr(error)
        line = {"run": label, "request": request["name"], "outcome": outcome, "reply": reply}
        print(json.dumps(line), file=sys.stderr, flush=True)
        return outcome

    connector, timeout = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(3600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        return Counter(await asyncio.gather(*(ask(session, each) for each in requests)))


def template_flag(model: str, scratch: Path) -> str:
    """For llama-server, if the model's own template would keep it from parsing calls."""
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns="*.jinja")
    own = Path(folder, "chat_template.jinja")
    source = own.read_text("utf-8") if own.exists() else ""
    if "<tool_call>" not in source or "tool_calls" in source:
        return ""
    (file := scratch / own.name).write_text(_CALLS_IN_CONTENT + source, "utf-8")
    return f" --chat-template-file {shlex.quote(str(file))}"


def main(
    model: str,
    server: Annotated[
        list[str] | None,
        typer.Option(help="Firstword, llama.cpp or NAME=COMMAND with {port}. By default both."),
    ] = None,
    thinking: Annotated[bool | None, typer.Option(help="By default without, then with.")] = None,
    at_once: Annotated[int, typer.Option(min=1, max=16)] = 8,
    max_tokens: Annotated[int, typer.Option(min=1)] = 2048,
    first: Annotated[int, typer.Option(min=1, help="Sends only so many requests.")] = 40,
    folder: Annotated[Path, typer.Option(help="Where the peers are set up.")] = DEFAULT_FOLDER,
) -> None:
    """Count each server's right tool calls. Every reply goes to standard error."""
    requests, rows, notes = load_requests()[:first], [], []
    greedy = {"model": model, "temperature": 0, "max_tokens": max_tokens}
    with tempfile.TemporaryDirectory() as scratch:
        commands = {}
        for given in server or (OURS, LLAMA_CPP):
            if given == LLAMA_CPP:
                flag = template_flag(model, Path(scratch))
                commands[given] = Peers(folder).command(given, model, concurrent=True) + flag
                notes += [f"{given}: {Peers(folder).version(given)}."]
                notes += ["Its template was extended to write past calls."] * bool(flag)
            else:
                commands.update(
                    [
                        (OURS, firstword(model, "--max-wait 3600s"))
                        if given == OURS
                        else named_command(given)
                    ]
                )
        for name, command in commands.items():
            with running(command) as started:
                for thinks in (False, True) if thinking is None else (thinking,):
                    switch = {"chat_template_kwargs": {"enable_thinking": thinks}}
                    options = greedy | switch | {"parallel_tool_calls": True}
                    label = f"{name} | {'on' if thinks else 'off'}"
                    counts = asyncio.run(outcomes(started.url, requests, options, at_once, label))
                    rows.append([label, *(str(counts[outcome]) for outcome in OUTCOMES)])
    heads = ["Server", "Thinking", *(outcome.capitalize() for outcome in OUTCOMES)]
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(row)} |")
    print(f"\n{model}: {len(requests)} model-written requests, greedy, {at_once} at once.", *notes)


if __name__ == "__main__":
    typer.run(main)
