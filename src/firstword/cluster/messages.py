"""What crosses between a gateway and its replicas."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from firstword.records.record import RequestRecord
from firstword.serving.scheduling.cost import CostModel, Sparsity

HEARTBEAT_S = 5.0  # A reply has a frame this often, if only an empty one.

Headers = Sequence[tuple[bytes, bytes]]
Records = Sequence[tuple[str, RequestRecord]]  # Each with its cache partition.


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardedRequest:
    """An HTTP request that the gateway has let in. Its API key stays behind."""

    method: str
    path: str
    query: bytes
    headers: Headers
    body: bytes
    tenant: str


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadReport:
    """A replica's load. Reports come with replies and from Ray, so `number` puts them in order."""

    number: int
    backlog_s: float
    cost: CostModel
    cache_tokens: int

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        cost = CostModel(**fields["cost"] | {"sparsity": Sparsity(**fields["cost"]["sparsity"])})
        return replace(cls(**fields), cost=cost)


@dataclass(slots=True, kw_only=True)
class Frame:
    """All of a reply that was ready at once. The first says that its jobs were taken or refused."""

    status: int | None = None
    headers: Headers = ()
    body: bytes = b""  # Of a stream, whole events.
    last: bool = False
    report: LoadReport | None = None
    records: Records = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaStatus:
    """What a replica says of itself, for the fleet's metrics and Live page."""

    replica: str
    description: Sequence[str]
    metrics: str
    live: dict[str, Any]  # What its own Live page would show.
    records: Records = ()
