"""What a gateway knows of its replicas: their backlogs, and what it has sent to each."""

import threading
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import Any

from firstword.cluster.messages import LoadReport
from firstword.cluster.prefix_hashes import PrefixHashes
from firstword.serving.scheduling.cost import CostModel
from firstword.serving.scheduling.routing import Offer, earliest

# Identical machines calibrate up to this ratio apart. Taking that at its word would send every new
# prefix to the one that seems quicker, and leave the other's cache empty.
_SAME_SPEED_RATIO = 1.5
# A replica that calibrated on a busy node reports too slow a speed until it has run this much.
_PROVING_TOKENS = 4096

Reports = Mapping[str, dict[str, Any]]  # By replica, as Ray Serve last passed them on.


@dataclass(eq=False, slots=True)
class Booking:
    """A request on its way to a replica, whose reports do not count it yet."""

    replica: str
    hashes: PrefixHashes
    prefill_s: float


@dataclass(slots=True)
class _Replica:
    report: LoadReport
    bookings: set[Booking] = field(default_factory=set)
    # The tokens behind each digest, the least recently used first, as its cache evicts them.
    pieces: OrderedDict[bytes, int] = field(default_factory=OrderedDict)
    filled_tokens: int = 0

    def hear(self, report: LoadReport) -> None:
        self.report = max(self.report, report, key=attrgetter("number"))

    def offer(self, hashes: PrefixHashes, usual: CostModel) -> Offer:
        cost = self.report.cost
        alike = 1 / _SAME_SPEED_RATIO < cost.token_s / usual.token_s < _SAME_SPEED_RATIO
        if alike or self.filled_tokens < _PROVING_TOKENS:
            cost = usual
        backlog_s = self.report.backlog_s + sum(booking.prefill_s for booking in self.bookings)
        return Offer(backlog_s, self._cached_tokens(hashes), cost)

    def remember(self, hashes: PrefixHashes) -> None:
        """Later pieces go in first, so that none outlasts those before it."""
        sizes = [end - start for start, end in pairwise([0, *hashes.ends])]
        pieces = [(hashes.cache_key, 1)] if hashes.cache_key else []
        for digest, tokens in reversed([*zip(hashes.digests, sizes, strict=True), *pieces]):
            self.filled_tokens += tokens - self.pieces.pop(digest, 0)
            self.pieces[digest] = tokens
        while self.filled_tokens > self.report.cache_tokens:
            self.filled_tokens -= self.pieces.popitem(last=False)[1]

    def _cached_tokens(self, hashes: PrefixHashes) -> int:
        def lacks(index: int) -> bool:
            digest = hashes.digests[index]
            coming = (booking.hashes.digests[index : index + 1] for booking in self.bookings)
            return digest not in self.pieces and [digest] not in coming

        held = bisect_left(range(len(hashes.digests)), True, key=lacks)
        return max(hashes.pinned_tokens, hashes.ends[held - 1] if held else 0)


class RoutingTable:
    """For any thread, since Ray Serve may run its router on one of its own."""

    def __init__(self) -> None:
        self._replicas: dict[str, _Replica] = {}  # The longest unused first.
        self._lock = threading.Lock()

    def book(self, hashes: PrefixHashes, reports: Reports, failed: Collection[str] = ()) -> Booking:
        """Chooses among those that `reports` names, but for some that have failed it."""
        with self._lock:
            self._update(reports)
            replicas = self._replicas
            names = [name for name in replicas if name not in failed]
            names.sort(key=lambda name: hashes.cache_key not in replicas[name].pieces)
            usual = _median([replica.report.cost for replica in replicas.values()])
            offers = [replicas[name].offer(hashes, usual) for name in names]
            index = earliest(hashes.tokens, offers)
            name, offer = names[index], offers[index]
            prefill_s = offer.cost.prefill_s(offer.cached_tokens, hashes.tokens)
            replicas[name].bookings.add(booking := Booking(name, hashes, prefill_s))
            if hashes.tokens:
                replicas[name] = replicas.pop(name)
            return booking

    def settle(self, booking: Booking, *, taken: bool) -> None:
        """Only the first call counts."""
        with self._lock:
            replica = self._replicas.get(booking.replica)
            if replica and booking in replica.bookings:
                replica.bookings.remove(booking)
                if taken:
                    replica.remember(booking.hashes)

    def hear(self, name: str, report: LoadReport) -> None:
        with self._lock:
            if replica := self._replicas.get(name):
                replica.hear(report)

    def _update(self, reports: Reports) -> None:
        known = {name: replica for name, replica in self._replicas.items() if name in reports}
        for name, replica in known.items():
            if reports[name]["number"] > replica.report.number:
                replica.hear(LoadReport.from_json(reports[name]))
        new = {n: _Replica(LoadReport.from_json(r)) for n, r in reports.items() if n not in known}
        self._replicas = new | known


def _median(costs: Sequence[CostModel]) -> CostModel:
    return sorted(costs, key=attrgetter("token_s"))[(len(costs) - 1) // 2]
