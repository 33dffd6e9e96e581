"""The replicas, as a gateway calls them. No other part of a gateway knows of Ray."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from typing import Any

from ray.serve.handle import DeploymentHandle

from firstword.cluster.journal import Journal
from firstword.cluster.messages import ForwardedRequest, Frame, ReplicaStatus
from firstword.cluster.tickets import EarliestTicket, RoundTicket
from firstword.errors import EngineStopped

_STATUS_S = 5.0
_PLAIN_PICKLE: dict[str, Any] = {
    "request_serialization": "pickle",
    "response_serialization": "pickle",
}


class Fleet:
    def __init__(self, replicas: DeploymentHandle[Any], journal: Journal) -> None:
        self._answer = replicas.options(method_name="answer", stream=True, **_PLAIN_PICKLE)
        self._status = replicas.options(method_name="status")
        self._journal = journal

    async def ask(
        self, ticket: EarliestTicket, forwarded: ForwardedRequest
    ) -> AsyncGenerator[Frame]:
        """Raises EngineStopped if the replica fails. Closing it early is a hang-up."""
        reply: Any = self._answer.remote(ticket, forwarded, self._journal.salt)
        ended = False
        try:
            async for frame in reply:
                ticket.settle(taken=frame.status in (None, 200))
                if frame.report:
                    ticket.hear(frame.report)
                self._journal.add(frame.records)
                ended = frame.last
                yield frame
        except (Exception, asyncio.CancelledError) as error:
            if _is_cancelled():  # Or else it was the replica that was cancelled.
                raise
            if not ended:
                logging.getLogger(__name__).warning("A replica has failed: %r", error)
                raise EngineStopped("The replica that had this request has failed.") from error
        finally:
            ticket.settle(taken=False)
            if not ended:
                reply.cancel()

    async def statuses(self) -> list[ReplicaStatus]:
        """Of those that answer. The first call shows the ticket how many more there are."""
        ticket = RoundTicket()
        answers = [await self._status_of_next(ticket)]
        answers += await asyncio.gather(*(self._status_of_next(ticket) for _ in ticket.unvisited))
        return list({answer.replica: answer for answer in answers if answer}.values())

    async def _status_of_next(self, ticket: RoundTicket) -> ReplicaStatus | None:
        reply: Any = self._status.remote(ticket, self._journal.salt)
        try:
            async with asyncio.timeout(_STATUS_S):
                status: ReplicaStatus = await reply
        except Exception:  # Ray, gRPC and the replica each have their own.
            reply.cancel()
            return None
        self._journal.add(status.records)
        return status


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
