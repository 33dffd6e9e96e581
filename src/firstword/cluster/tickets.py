"""A call's first argument, which tells the router where it goes.

Ray Serve builds the router itself, and a call's arguments are all that a gateway can show it.
"""

from abc import ABC, abstractmethod
from typing import Any

from firstword.cluster.messages import LoadReport
from firstword.cluster.prefix_hashes import PrefixHashes
from firstword.cluster.routing_table import Booking, Reports, RoutingTable


class Ticket(ABC):
    @abstractmethod
    def choose(self, reports: Reports) -> str:
        """One of the replicas. Ray Serve asks again if it cannot reach that one."""

    def __reduce__(self) -> tuple[Any, ...]:
        """It stays in the gateway: a replica is given None."""
        return type(None), ()


class EarliestTicket(Ticket):
    """To the replica with the earliest first token."""

    def __init__(self, table: RoutingTable, hashes: PrefixHashes) -> None:
        self._table, self._hashes = table, hashes
        self._booking: Booking | None = None
        self._tried: set[str] = set()

    def choose(self, reports: Reports) -> str:
        self.settle(taken=False)
        if self._tried.issuperset(reports):
            self._tried.clear()
        self._booking = self._table.book(self._hashes, reports, self._tried)
        self._tried.add(self._booking.replica)
        return self._booking.replica

    def settle(self, *, taken: bool) -> None:
        if self._booking:
            self._table.settle(self._booking, taken=taken)

    def hear(self, report: LoadReport) -> None:
        if self._booking:
            self._table.hear(self._booking.replica, report)


class RoundTicket(Ticket):
    """To another replica each time that it is used, while there is another."""

    def __init__(self) -> None:
        self.unvisited: set[str] = set()
        self._visited: set[str] = set()

    def choose(self, reports: Reports) -> str:
        name = next((name for name in reports if name not in self._visited), next(iter(reports)))
        self._visited.add(name)
        self.unvisited = reports.keys() - self._visited
        return name
