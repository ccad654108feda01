"""The offers that a job holds, and what it has learnt of each agent. No I/O; the time is handed in."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from executor.framework import attributes, placement
from executor.framework.placement import Demand, Room
from executor.framework.resources import OfferedResources
from executor.framework.wire import Offer

SHUN_SECONDS = 60.0


class Lot(NamedTuple):
    """One agent's offers, which a single ACCEPT may combine."""

    offers: list[Offer]
    pool: OfferedResources

    @classmethod
    def of(cls, offers: list[Offer]) -> "Lot":
        return cls(offers, OfferedResources(resource for offer in offers for resource in offer.resources))

    @property
    def room(self) -> Room:
        first = self.offers[0]
        known = attributes.from_wire(first.attributes, first.hostname)
        return Room(first.agent_id.value, self.pool.free, known)

    def maintenance_in(self, date: float) -> float | None:
        """Returns the seconds from `date` to the agent's maintenance: zero during it, and None if none is
        due.

        A window that has passed stays in the offers until the operator clears the schedule."""
        if (window := self.offers[-1].unavailability) is None:
            return None
        start = window.start.nanoseconds / 1e9
        is_over = window.duration is not None and date >= start + window.duration.nanoseconds / 1e9
        return None if is_over else max(start - date, 0)


class Plan(NamedTuple):
    """What to do with the offers at hand: which to launch on, and which to decline."""

    lots: list[Lot]
    """The lot for each instance to launch. A lot is repeated if it takes several."""
    declined: list[Offer]
    wants_more: bool = False
    """Whether a gang has begun to gather offers, so that those it declined earlier should come back."""


class _Shun(NamedTuple):
    until: float
    why: str
    is_absolute: bool


class OfferBook:
    """Holds a job's offers, and decides which to use, keep or decline."""

    def __init__(self, demand: Demand, hold_seconds: float) -> None:
        """A gang keeps useful offers for `hold_seconds` while it waits for the rest."""
        self._demand, self._hold_seconds = demand, hold_seconds
        self._held: dict[str, Offer] = {}
        self._holding_since: float | None = None
        self._has_news = False
        self._last_seen: dict[str, Room] = {}
        self._has_fitted: set[str] = set()
        self._shuns: dict[str, _Shun] = {}
        self.with_image: set[str] = set()

    def add(self, offers: Iterable[Offer]) -> None:
        self._held |= {offer.id.value: offer for offer in offers}
        self._has_news = True

    def rescind(self, offer_id: str) -> None:
        self._held.pop(offer_id, None)

    def clear(self) -> None:
        """Forgets the offers that are held, as when the subscription that brought them has ended."""
        self._held, self._holding_since = {}, None

    def forget_agent(self, agent_id: str) -> None:
        self._last_seen.pop(agent_id, None)
        self._has_fitted.discard(agent_id)

    def shun(self, agent_id: str, why: str, now: float, *, is_absolute: bool) -> None:
        """Avoids an agent for SHUN_SECONDS. Unless `is_absolute`, it is still used if no other could run the
        job."""
        self._shuns[agent_id] = _Shun(now + SHUN_SECONDS, why, is_absolute)

    def has_choice(self, now: float) -> bool:
        """Whether an agent that is not shunned has ever had room for the job."""
        return any(not self._shun_of(agent_id, now) for agent_id in self._has_fitted)

    def _shun_of(self, agent_id: str, now: float) -> _Shun | None:
        return shun if (shun := self._shuns.get(agent_id)) and now < shun.until else None

    def _usable(self, rooms: Iterable[Room], now: float) -> list[Room]:
        has_choice = self.has_choice(now)
        return [
            room
            for room in rooms
            if not ((shun := self._shun_of(room.agent_id, now)) and (shun.is_absolute or has_choice))
        ]

    def _lots(self) -> dict[str, Lot]:
        by_agent: dict[str, list[Offer]] = {}
        for offer in self._held.values():
            by_agent.setdefault(offer.agent_id.value, []).append(offer)
        return {agent_id: Lot.of(offers) for agent_id, offers in by_agent.items()}

    def _is_gathering(self, now: float) -> bool:
        return self._holding_since is not None and now < self._holding_since + self._hold_seconds

    def plan(self, count: int, occupants: Mapping[str, int], now: float, date: float = 0) -> Plan:
        """Decides what to do with the held offers, for `count` waiting instances.

        `occupants` counts the job's instances on each agent. `now` is the monotonic clock, and `date` the
        wall clock, in which maintenance is scheduled."""
        if count and not self._has_news and self._is_gathering(now):
            return Plan([], [])
        lots, self._has_news = self._lots(), False
        rooms = {
            agent_id: lot.room._replace(maintenance_in=lot.maintenance_in(date))
            for agent_id, lot in lots.items()
        }
        self._last_seen |= rooms
        fitting = [room for room in rooms.values() if placement.room_for(self._demand, room)]
        self._has_fitted |= {room.agent_id for room in fitting}
        usable = [
            room._replace(
                occupants=occupants.get(room.agent_id, 0),
                is_suspect=room.agent_id in self._shuns,
                is_cold=room.agent_id not in self.with_image,
            )
            for room in self._usable(fitting, now)
        ]
        chosen = placement.place(self._demand, count, usable)
        begins = self._holding_since is None
        if count and usable and not chosen and (begins or self._is_gathering(now)):
            self._holding_since = now if begins else self._holding_since
            self._held = {
                offer.id.value: offer for room in usable for offer in lots.pop(room.agent_id).offers
            }
            return Plan([], [offer for lot in lots.values() for offer in lot.offers], begins)
        self.clear()
        # What a launch leaves of an offer is not known until it is offered again.
        for agent_id in (used := set(chosen)):
            del self._last_seen[agent_id]
        unused = [offer for agent_id, lot in lots.items() if agent_id not in used for offer in lot.offers]
        return Plan([lots[agent_id] for agent_id in chosen], unused)

    def why_waiting(self, count: int, now: float) -> str:
        rooms = list(self._last_seen.values())
        why = placement.shortfall(self._demand, count, self._usable(rooms, now), "offer")
        if why and not placement.shortfall(self._demand, count, rooms, "offer"):
            shuns = filter(None, (self._shun_of(room.agent_id, now) for room in rooms))
            return f"only agents that have just failed the job have room: {next(shuns).why}"
        return why or "other frameworks hold the offers that fitted"
