"""Shares the queue among tenants: who gets a place in it, and in which order their requests run.

A tenant is the name of an API key. Requests wait in the engine, which orders them by priority and then by arrival. So
the server makes tenants take turns by adding each request's round to its priority, as in self-clocked fair queueing.
"""

from collections import Counter
from typing import NamedTuple

from diptych.server.replies.errors import HttpError

MAX_PRIORITY = 2**31 - 1  # the rest of the engine's 64 bits hold the round
_ROUNDS = 2**32


class _Turn(NamedTuple):
    tenant: str
    priority: int
    round: int
    is_image: bool


class FairQueue:
    """Counts each tenant's requests in flight, and gives them their turns. Only the event loop uses it."""

    def __init__(self) -> None:
        self.in_flight = Counter[str]()  # by tenant, the requests whose body has arrived
        self._turns: dict[object, _Turn] = {}  # by request
        self._finished_round: dict[int, int] = {}  # for each priority that a request has now

    def check_room(self, tenant: str, capacity: int) -> None:
        """Raise a 429 if the queue is full, and the tenant has its share of it.

        A tenant may use the places that others leave free. When those others come, they get their shares on top, so
        that no accepted request is dropped. The queue is then over its capacity until the excess has run.
        """
        own, active = self.in_flight[tenant], {*+self.in_flight, tenant}
        share = max(capacity // len(active), 1)
        if self.in_flight.total() >= capacity and own >= share:
            whose = "This API key has" if tenant else "The server has"
            raise HttpError(
                429, "queue_full", f"{whose} {own} requests in flight, and may have {share}. Try again shortly."
            )

    def take_turn(self, request: object, tenant: str, priority: int, is_image: bool) -> int:
        """Return the request's priority for the engine. It joins the first round in which its tenant has no request."""
        finished = self._finished_round.setdefault(priority, 0)
        own = [turn.round for turn in self._turns_at(priority) if turn.tenant == tenant]
        turn = self._turns[request] = _Turn(tenant, priority, max([finished, *own]) + 1, is_image)
        return priority * _ROUNDS + turn.round

    def end_turn(self, request: object, has_run: bool) -> None:
        """Forget a request's turn, if it has one. A request that was refused or cancelled finishes no round."""
        if (turn := self._turns.pop(request, None)) is None:
            return
        others = self._turns_at(turn.priority)
        if not others:
            del self._finished_round[turn.priority]
        elif has_run:
            # An answer in text overtakes images, and must not finish the rounds in which those still wait.
            reached = min([turn.round, *(other.round for other in others if other.is_image)])
            self._finished_round[turn.priority] = max(self._finished_round[turn.priority], reached)

    def _turns_at(self, priority: int) -> list[_Turn]:
        return [turn for turn in self._turns.values() if turn.priority == priority]
