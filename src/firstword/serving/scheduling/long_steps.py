"""Decides when a prompt may have a long step to itself, which an arrival pauses after a layer.

A long step reads the weights and the KV once for many tokens, but publishes nothing until it ends.
"""

import math
from collections.abc import Sequence

from firstword.serving.scheduling.task import Task

MOST_PAUSED = 4  # Each keeps the residuals of up to a step's tokens.
CAUTION_S = 2.0


class LongSteps:
    def __init__(self, layers: int) -> None:
        self.layers = layers  # Zero if the backend cannot pause.
        self._cancelled, self._cancelled_s = False, -math.inf

    def note_cancelled(self) -> None:
        """A cancelled task loses its paused work, so for `CAUTION_S` steps are short.

        A client that cancels and resends at every keystroke would otherwise never advance.
        """
        self._cancelled = True

    def allowed(self, line: Sequence[Task], prefilling: Sequence[Task], now_s: float) -> bool:
        """For the first in `line`. Tenants take turns, and those must stay short to be even."""
        if self._cancelled:
            self._cancelled, self._cancelled_s = False, now_s
        if not (self.layers and line) or now_s - self._cancelled_s < CAUTION_S:
            return False
        leader = line[0]
        if leader.next_draw < len(leader.tokens):  # Scoring comes after the last chance to pause.
            return False
        tenant = leader.request.tenant
        if any(t.blocked or not t.can_draw or t.request.tenant != tenant for t in prefilling):
            return False
        return sum(t.paused is not None for t in prefilling if t is not leader) < MOST_PAUSED


def behind_paused_prefixes(order: Sequence[Task]) -> list[Task]:
    """A paused task moves just ahead of the first that would compute half of its tokens again."""
    line = list(order)
    for owner in (task for task in order if task.paused):
        place = line.index(owner)
        first = next((at for at in range(place) if _shares_paused(line[at], owner)), place)
        line.insert(first, line.pop(place))
    return line


def _shares_paused(task: Task, owner: Task) -> bool:
    start, half = owner.computed, (owner.computed + owner.segment_end + 1) // 2
    return (
        not task.paused
        and task.computed < half <= task.reusable
        and task.page_table.partition == owner.page_table.partition
        and task.tokens[start:half] == owner.tokens[start:half]
        and task.tokens[:start] == owner.tokens[:start]
    )
