"""The most that a load test can cost, worked out before anything is sent."""

import heapq
import itertools
import json
from collections.abc import Iterator, Sequence

from firstword.tools.bench.endpoint import Prices
from firstword.tools.bench.plan import Point
from firstword.tools.bench.token_counter import SAMPLE_TOKENS
from firstword.tools.traffic.workload import PlannedConversation, PlannedMessage, Workload

_PROSE_MARGIN = 1.25  # For a server that counts more tokens in our prose than we do.
_TEMPLATE_TOKENS = 100
_MARKER_TOKENS = 8
_LEAST_OUTPUT_TOKENS = 16  # Some APIs take no lower limit.
_SETUP_REQUESTS = 12
_SAMPLED_CONVERSATIONS = 5000


def most_spent(prices: Prices, workload: Workload, points: Sequence[Point], warmup: int) -> float:
    """If nothing is cached and every reply runs to its limit."""
    counts = [_most_requests(workload, point) for point in points]
    setup = _cost(prices, 3 * SAMPLE_TOKENS, 0) + _SETUP_REQUESTS * _cost(prices, 0, 0)
    priming = sum(_cost(prices, _most_tokens(message), 0) for message in workload.shared)
    runs = sum(_costliest(prices, workload, count) for count in (*counts, warmup))
    return setup + len(points) * priming + runs


def _most_requests(workload: Workload, point: Point) -> int:
    if point.arrivals == "trace" and point.duration_s:
        return sum(1 for _ in point.slots(workload, seed=0))
    return point.requests or 0


def _costliest(prices: Prices, workload: Workload, requests: int) -> float:
    """The sum of the `requests` costliest turns of the first `requests` conversations."""
    looked_at = min(requests, max(workload.requests or 0, _SAMPLED_CONVERSATIONS))
    conversations = itertools.islice(workload.conversations(), looked_at)
    costs = (cost for each in conversations for cost in _turn_costs(prices, each))
    costliest = heapq.nlargest(looked_at, costs)
    return sum(costliest) + (requests - looked_at) * max(costliest, default=0)


def _turn_costs(prices: Prices, conversation: PlannedConversation) -> Iterator[float]:
    tokens = float(len(json.dumps(conversation.options)) if conversation.options else 0)
    for turn in conversation.turns:
        tokens += sum(map(_most_tokens, turn.messages))
        yield _cost(prices, tokens, turn.output_tokens)
        tokens += turn.output_tokens * _PROSE_MARGIN + _MARKER_TOKENS


def _most_tokens(message: PlannedMessage) -> float:
    """No tokenizer makes more tokens of a user's text than it has bytes."""
    fields = len(json.dumps(message.fields)) if message.fields else 0
    sizes = (
        len(p.encode()) if isinstance(p, str) else p.tokens * _PROSE_MARGIN for p in message.parts
    )
    return _MARKER_TOKENS + fields + sum(sizes)


def _cost(prices: Prices, prompt_tokens: float, output_tokens: int) -> float:
    prompt_cost = (prompt_tokens + _TEMPLATE_TOKENS) * max(prices.input, prices.cached or 0)
    return (prompt_cost + max(output_tokens, _LEAST_OUTPUT_TOKENS) * prices.output) / 1e6
