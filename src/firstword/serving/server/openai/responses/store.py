"""Keeps finished responses in memory, within a size and an age, and apart for each API key."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Self

from firstword.settings import ServerOptions

_ENTRY_BYTES = 600  # What the objects and index entries of one item or response take.


@dataclass(frozen=True, slots=True)
class StoredItem:
    id: str
    json: bytes
    fingerprint: int | None = None  # Of an item of the assistant's, however it is written.


@dataclass(frozen=True, slots=True, eq=False)
class ItemChain:
    """A conversation: the items of its last turn, after a chain that others may share."""

    earlier: Self | None
    items: Sequence[StoredItem]
    size_bytes: int  # With all the earlier ones.

    @classmethod
    def after(cls, earlier: Self | None, items: Sequence[StoredItem]) -> Self:
        if earlier and not earlier.items:
            earlier = earlier.earlier  # Or a chain of empty turns could grow without a limit.
        own_bytes = sum(len(item.id) + len(item.json) + _ENTRY_BYTES for item in items)
        return cls(earlier, items, own_bytes + (earlier.size_bytes if earlier else 0))

    @property
    def own_bytes(self) -> int:
        return self.size_bytes - (self.earlier.size_bytes if self.earlier else 0)

    def turns(self) -> Iterator[Self]:
        """The last first."""
        turn: Self | None = self
        while turn:
            yield turn
            turn = turn.earlier

    def all_items(self) -> list[StoredItem]:
        return [item for turn in reversed(list(self.turns())) for item in turn.items]


@dataclass(frozen=True, slots=True)
class StoredResponse:
    id: str
    json: bytes
    chain: ItemChain  # It ends with the response's own output.
    outputs: int  # How many items that is.

    @property
    def own_bytes(self) -> int:
        return len(self.json) + _ENTRY_BYTES


class ResponseStore:
    """A response keeps its whole conversation, also once the earlier responses have gone."""

    def __init__(
        self,
        most_bytes: int = ServerOptions.response_store_bytes,
        age_s: float = ServerOptions.response_store_age_s,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.most_bytes, self._age_s, self._clock = most_bytes, age_s, clock
        self._tenants: defaultdict[str, _TenantResponses] = defaultdict(_TenantResponses)

    @property
    def size_bytes(self) -> int:
        return sum(tenant.size_bytes for tenant in self._tenants.values())

    def add(self, tenant: str, response: StoredResponse) -> None:
        """Room is made at the cost of the key that has the most, from its oldest on."""
        if response.own_bytes + response.chain.size_bytes > self.most_bytes:
            return
        self._of(tenant).add(response, self._clock() + self._age_s)
        while self.size_bytes > self.most_bytes:
            largest = max(self._tenants.values(), key=lambda each: each.size_bytes)
            largest.remove(next(iter(largest.responses)))

    def response(self, tenant: str, identifier: str) -> StoredResponse | None:
        found = self._of(tenant).responses.get(identifier)
        return found[0] if found else None

    def item(self, tenant: str, identifier: str) -> StoredItem | None:
        copies = self._of(tenant).items.get(identifier)
        return next(reversed(copies.values())) if copies else None

    def remove(self, tenant: str, identifier: str) -> None:
        self._tenants[tenant].remove(identifier)

    def _of(self, tenant: str) -> "_TenantResponses":
        for each in self._tenants.values():
            each.expire(self._clock())
        return self._tenants[tenant]


class _TenantResponses:
    def __init__(self) -> None:
        self.size_bytes = 0
        # The oldest first, each with the time at which it expires.
        self.responses: OrderedDict[str, tuple[StoredResponse, float]] = OrderedDict()
        self.items: dict[str, dict[str, StoredItem]] = {}  # By their id, then their response's.
        self._holders: Counter[ItemChain] = Counter()  # Responses and later turns, for each turn.

    def add(self, response: StoredResponse, expires_s: float) -> None:
        self.responses[response.id] = response, expires_s
        self.size_bytes += response.own_bytes
        for item in response.chain.items:
            self.items.setdefault(item.id, {})[response.id] = item
        for turn in response.chain.turns():
            self._holders[turn] += 1
            if self._holders[turn] > 1:
                break
            self.size_bytes += turn.own_bytes

    def remove(self, identifier: str) -> None:
        response, _ = self.responses.pop(identifier)
        self.size_bytes -= response.own_bytes
        for name in {item.id for item in response.chain.items}:
            del self.items[name][identifier]
            if not self.items[name]:
                del self.items[name]
        for turn in response.chain.turns():
            self._holders[turn] -= 1
            if self._holders[turn]:
                break
            del self._holders[turn]
            self.size_bytes -= turn.own_bytes

    def expire(self, now_s: float) -> None:
        while self.responses:
            oldest, expires_s = next(iter(self.responses.values()))
            if expires_s > now_s:
                return
            self.remove(oldest.id)
