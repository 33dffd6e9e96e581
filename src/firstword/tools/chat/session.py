"""Reads a line, streams the answer, and says how quick it was."""

import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from time import perf_counter

import typer

from firstword.errors import InvalidRequest, Overloaded

Messages = list[dict[str, str]]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A reply must not drive the terminal.


@dataclass(frozen=True, slots=True)
class Counts:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


Responder = Callable[[Messages], Generator[str | Counts, None, None]]


def converse(respond: Responder, system: str | None) -> None:
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    for line in _lines():
        if line == "/new":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(respond, asked)}]
        except (InvalidRequest, Overloaded) as error:
            typer.secho(f"{_CONTROL.sub('', str(error))} /new starts afresh.", fg="red", err=True)


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        typer.secho("Ctrl-C stops a reply, /new starts afresh, and Ctrl-D leaves.", dim=True)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line
    if interactive:
        typer.echo()


def _answer(respond: Responder, messages: Messages) -> str:
    began_s, text, stamps_s, counts = perf_counter(), "", [], None
    with suppress(KeyboardInterrupt), closing(respond(messages)) as pieces:
        for piece in pieces:
            if isinstance(piece, Counts):
                counts = piece
                continue
            stamps_s.append(perf_counter() - began_s)
            text += piece
            typer.echo(_CONTROL.sub("", piece), nl=False)
    typer.echo()
    if stamps_s:
        typer.secho(describe_speed(stamps_s, counts) + "\n", dim=True)
    return text


def describe_speed(stamps_s: list[float], counts: Counts | None) -> str:
    """`stamps_s` has the time of each piece of text since the question was sent."""
    parts = [f"first token {1000 * stamps_s[0]:,.0f} ms"]
    if stamps_s[-1] > stamps_s[0]:
        count, unit = (counts.output_tokens, "tokens") if counts else (len(stamps_s), "chunks")
        parts.append(f"{(count - 1) / (stamps_s[-1] - stamps_s[0]):,.0f} {unit}/s")
    if counts:
        parts.append(f"{counts.cached_tokens:,} of {counts.prompt_tokens:,} prompt tokens cached")
    return " · ".join(parts)
