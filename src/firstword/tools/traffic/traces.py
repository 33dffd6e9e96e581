"""Mooncake, Azure and BurstGPT traces and our own request log, read into compact columns."""

import hashlib
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson
from numpy.typing import NDArray

from firstword.errors import FirstwordError
from firstword.records.codec import ShapeError
from firstword.records.record import Outcome, Prefix, RequestRecord, decode_entry
from firstword.tools.traffic.cells import TimeColumn, read_count
from firstword.tools.traffic.rows import Row, RowReader, first_of, plain_name

_MOONCAKE_RUN_TOKENS = 512
_SPREADSHEET_DAYS = range(36_526, 73_051)  # The years 2000 to 2099.
_UNKNOWN = -1


@dataclass(frozen=True)
class _Format:
    name: str
    prompt: str
    output: str
    unit_s: float = 1.0


_MOONCAKE = _Format("Mooncake", "input_length", "output_length", unit_s=1e-3)
_AZURE = _Format("Azure", "ContextTokens", "GeneratedTokens")
_BURSTGPT = _Format("BurstGPT", "Request tokens", "Response tokens")
_LOG = _Format("Firstword", "prompt", "output")
_FORMATS = {plain_name(format.prompt): format for format in (_MOONCAKE, _AZURE, _BURSTGPT)}
_COLUMNS_IN_WORDS = "a timestamp beside " + ", or ".join(
    f"{format.prompt} and {format.output}" for format in _FORMATS.values()
)


@dataclass(frozen=True, slots=True)
class TraceRow:
    start_s: float
    prompt_tokens: int
    output_tokens: int
    prefix: Prefix


@dataclass(frozen=True)
class Trace:
    """Rows in order of time, from zero. The columns stay in file order, under `_order`."""

    format: str
    notes: tuple[str, ...]
    starts_s: NDArray[np.float64]
    _order: NDArray[np.intp]
    _columns: "_Columns"

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[TraceRow]:
        columns = self._columns
        for start_s, row in zip(self.starts_s, self._order, strict=True):
            hashes = columns.hashes[columns.hash_starts[row] : columns.hash_starts[row + 1]]
            prefix = Prefix(run_tokens=columns.run_tokens, hashes=tuple(hashes))
            yield TraceRow(float(start_s), columns.prompts[row], columns.outputs[row], prefix)


def read_trace(path: Path, *, skip_bad_rows: bool = False, spread_ticks: bool = True) -> Trace:
    reader = RowReader(path, _is_header, _COLUMNS_IN_WORDS, skip_bad_rows)
    columns = _Columns()
    for _ in reader.map(columns.add):
        pass
    if columns.format is None or not columns.prompts or max(columns.prompts) == _UNKNOWN:
        raise FirstwordError(f"{path} holds no requests.")
    notes = [*reader.notes, *columns.fill_unknown_lengths()]
    if columns.left_out:
        notes.append(f"Rows left out because they failed or have no tokens: {columns.left_out:,}.")
    times = columns.times.values(str(path), may_have_decimal_commas=reader.delimiter == ";")
    order = np.argsort(times, kind="stable")
    unit_s = 1.0 if columns.times.holds_dates else _unit_s(columns.format, times[order[0]])
    starts_s = (times[order] - times[order[0]]) * unit_s
    if columns.format is _MOONCAKE and spread_ticks and (tick_s := _spread_ticks(starts_s)):
        notes.append(
            f"The trace's times fall on ticks of {tick_s:.3g} s, so each tick's requests are "
            "spread evenly over it. --keep-ticks sends them together."
        )
    return Trace(columns.format.name, tuple(notes), starts_s, order, columns)


def _is_header(row: Row) -> bool:
    return "timestamp" in row and first_of(row, _FORMATS) is not None


def _unit_s(format: _Format, earliest: float) -> float:
    """Guessed from the size of the value: Unix ns, us or ms, or a spreadsheet's day number."""
    for least, unit_s in ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3)):
        if earliest > least:
            return unit_s
    return 86_400 if format is _AZURE and int(earliest) in _SPREADSHEET_DAYS else format.unit_s


def _spread_ticks(starts_s: NDArray[np.float64]) -> float | None:
    """In place. Returns the tick, or None where most rows have a time of their own."""
    ticks_s, firsts, counts = np.unique(starts_s, return_index=True, return_counts=True)
    if not 1 < len(ticks_s) <= len(starts_s) / 2:
        return None
    tick_s = float(np.median(np.diff(ticks_s)))
    widths_s = np.minimum(np.diff(ticks_s, append=np.inf), tick_s)
    places = np.arange(len(starts_s)) - np.repeat(firsts, counts)
    starts_s += places * np.repeat(widths_s / counts, counts)
    return tick_s


class _Columns:
    def __init__(self) -> None:
        self._run: int | None = None
        self.format: _Format | None = None
        self.times = TimeColumn()
        self.prompts, self.outputs = array("i"), array("i")
        self.hashes, self.hash_starts = array("q"), array("q", [0])
        self.run_tokens = _MOONCAKE_RUN_TOKENS
        self.left_out = 0

    def add(self, row: Row) -> None:
        if self.format is None:
            if "version" in row and "type" in row:
                self.format = _LOG
            elif name := first_of(row, _FORMATS):
                self.format = _FORMATS[name]
            else:
                raise ShapeError(f"this is not a trace, which has {_COLUMNS_IN_WORDS}")
        if self.format is _LOG:
            self._add_record(row)
            return
        prompt = read_count(self.format.prompt, row.get(plain_name(self.format.prompt)))
        output = read_count(self.format.output, row.get(plain_name(self.format.output)))
        self._append(row.get("timestamp"), prompt, output, _read_hashes(row.get("hashids")))

    def _add_record(self, row: Row) -> None:
        record = decode_entry(row | {"arrival_s": row.get("arrivals")}, [RequestRecord])
        if record is None:
            return
        run = record.origin.run if record.origin else None
        self._run = run if self._run is None else self._run
        if run != self._run:  # The other runs of a load test repeat the same traffic.
            return
        if record.outcome is Outcome.INVALID:
            self.left_out += 1
            return
        tokens = record.tokens
        prompt, output = (
            read_count(name, count) if count else _UNKNOWN
            for name, count in (
                ("prompt", tokens.prompt or tokens.asked_prompt),
                ("output", tokens.output),
            )
        )
        if record.prefix:
            self.run_tokens = max(1, record.prefix.run_tokens)
        hashes = list(record.prefix.hashes) if record.prefix else None
        self._append(record.arrival_s, prompt, output, _read_hashes(hashes))

    def _append(self, time: object, prompt: int, output: int, hashes: "array[int]") -> None:
        if not (prompt and output):
            self.left_out += 1
            return
        self.times.append("timestamp", time)
        self.prompts.append(prompt)
        self.outputs.append(output)
        self.hashes.extend(hashes)
        self.hash_starts.append(len(self.hashes))

    def fill_unknown_lengths(self) -> list[str]:
        """A rejected request has no logged length but is still load, so it gets the median."""
        filled = 0
        for column in (self.prompts, self.outputs):
            lengths = np.frombuffer(column, np.intc)
            if (unknown := lengths == _UNKNOWN).any():
                lengths[unknown] = 1 if unknown.all() else np.median(lengths[~unknown])
                filled = max(filled, int(unknown.sum()))
        return [f"Unanswered requests given the log's median length: {filled:,}."] if filled else []


def _read_hashes(value: object) -> "array[int]":
    if value is None or value == "":
        return array("q")
    try:
        ids = orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        ids = None
    if not isinstance(ids, list):
        raise ShapeError(f'"hash_ids" is {value!r:.40}, not a list')
    try:
        return array("q", ids)
    except (TypeError, OverflowError):
        return array("q", map(_hash_of, ids))


def _hash_of(id: object) -> int:
    """7, 7.0 and "7" are one id, whatever stands beside them."""
    text = str(id).removesuffix(".0")
    if re.fullmatch(r"-?\d{1,19}", text) and abs(int(text)) < 2**63:
        return int(text)
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest())
