"""A trace as a workload: text with the trace's lengths and shared prefixes."""

import itertools
from collections.abc import Iterator

from firstword.tools.traffic.traces import Trace, TraceRow
from firstword.tools.traffic.workload import Passage, PlannedConversation, Turn, Workload, user


def replay(name: str, trace: Trace, *, time_scale: float = 1, length_scale: float = 1) -> Workload:
    def conversation(lap: int, number: int, row: TraceRow) -> PlannedConversation:
        prompt_tokens, output_tokens = (
            max(1, round(tokens * length_scale))
            for tokens in (row.prompt_tokens, row.output_tokens)
        )
        runs = [Passage(f"{lap} {key}", size * length_scale) for key, size in _runs(number, row)]
        turn = Turn((user(*runs),), output_tokens, prompt_tokens=prompt_tokens)
        return PlannedConversation("", (turn,), start_s=row.start_s * time_scale)

    def conversations() -> Iterator[PlannedConversation]:
        for lap in itertools.count():
            yield from (conversation(lap, number, row) for number, row in enumerate(trace))

    return Workload(
        name=f"{name} ({trace.format} trace)",
        conversations=conversations,
        requests=len(trace),
        span_s=float(trace.starts_s[-1]) * time_scale,
        notes=trace.notes,
    )


def _runs(number: int, row: TraceRow) -> Iterator[tuple[str, int]]:
    """A key and a length for each run of the prompt. Tokens with no hash are unique."""
    left = row.prompt_tokens
    for run_hash in row.prefix.hashes:
        if left > 0:
            yield f"run {run_hash}", min(left, row.prefix.run_tokens)
            left -= row.prefix.run_tokens
    if left > 0:
        yield f"row {number}", left
