"""The offers that a framework holds, and what it knows of each agent. No I/O; the time is handed in."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from executor.scheduler.policy import attributes
from executor.scheduler.policy.amounts import Amounts, least, minus, most, plus
from executor.scheduler.policy.placement import Room
from executor.scheduler.policy.situation import Machine
from executor.scheduler.pools.mesos.api.wire import ListedAgent, Offer, Unavailability
from executor.scheduler.pools.mesos.resources import OfferedResources, open_to, with_largest_share

# The master's list may be this much behind what the framework has just launched or heard end.
_LAG_SECONDS = 1.0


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


def _maintenance_in(window: Unavailability | None, date: float) -> float | None:
    """Returns the seconds from `date` to an agent's maintenance: zero during it, and None if none is due.

    A window that has passed stays in the offers until the operator clears the schedule."""
    if window is None:
        return None
    start = window.start.nanoseconds / 1e9
    is_over = window.duration is not None and date >= start + window.duration.nanoseconds / 1e9
    return None if is_over else max(start - date, 0)


class _Agent:
    def __init__(self, known: attributes.Attributes) -> None:
        self.attributes = known
        self.total: Amounts = {}
        self.idle: Amounts = {}
        self.is_active = True
        self.window: Unavailability | None = None
        self.changed_at = -_LAG_SECONDS


class OfferBook:
    """Holds a framework's offers, beside the master's own count of what is idle on each agent.

    That count tells whether a job has room which is not on offer, as after the framework has declined it."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._agents: dict[str, _Agent] = {}
        self._held: dict[str, list[Offer]] = {}
        self._held_since: dict[str, float] = {}
        self.images = defaultdict[str, set[str]](set)
        """The labels of the images that have run on each agent."""

    def add(self, offers: Iterable[Offer], now: float) -> None:
        for offer in offers:
            self._held.setdefault(agent_id := offer.agent_id.value, []).append(offer)
            self._held_since.setdefault(agent_id, now)
            room = Lot.of(self._held[agent_id]).room
            agent = self._agents.setdefault(agent_id, _Agent(room.attributes))
            agent.attributes, agent.is_active, agent.window = room.attributes, True, offer.unavailability
            agent.idle, agent.total = most(agent.idle, room.free), most(agent.total, room.free)

    def rescind(self, offer_id: str) -> None:
        for agent_id, offers in list(self._held.items()):
            offers[:] = (offer for offer in offers if offer.id.value != offer_id)
            if not offers:
                self.take(agent_id)

    def take(self, agent_id: str) -> list[Offer]:
        del self._held_since[agent_id]
        return self._held.pop(agent_id)

    def take_unwanted(self, wanted: Collection[str], held_before: float) -> list[Offer]:
        """Takes the offers of all agents but the `wanted`, and of those too if they came before that time."""
        unwanted = [
            each for each, since in self._held_since.items() if each not in wanted or since < held_before
        ]
        return [offer for agent_id in unwanted for offer in self.take(agent_id)]

    def clear(self) -> None:
        """Forgets the offers that are held, as when the subscription that brought them has ended."""
        self._held, self._held_since = {}, {}

    def forget_agent(self, agent_id: str) -> None:
        self._agents.pop(agent_id, None)

    def forget_maintenance(self) -> None:
        """Forgets the agents' schedules, which only offers tell of, so that a change can be found out."""
        for agent_id, agent in self._agents.items():
            agent.window = agent.window if agent_id in self._held else None

    def note_use(self, agent_id: str, needs: Amounts, now: float, *, has_ended: bool) -> None:
        """Counts a task that has just been launched, or has just ended."""
        if agent := self._agents.get(agent_id):
            agent.idle = (
                least(plus(agent.idle, needs), agent.total) if has_ended else minus(agent.idle, needs)
            )
            agent.changed_at = now

    def note_listing(self, listed: Iterable[ListedAgent], asked_at: float) -> None:
        agents = {}
        for each in listed:
            info = each.agent_info
            known = attributes.from_wire(info.attributes, info.hostname)
            agents[info.id.value] = agent = self._agents.get(info.id.value) or _Agent(known)
            agent.attributes, agent.total = (
                known,
                with_largest_share(open_to(self._role, each.total_resources)),
            )
            agent.is_active = each.active and not each.deactivated and not each.drain_info
            if agent.changed_at + _LAG_SECONDS < asked_at:
                agent.idle = with_largest_share(
                    minus(agent.total, open_to(self._role, each.allocated_resources))
                )
        self._agents = {each: self._agents[each] for each in self._held if each in self._agents} | agents

    def machines(self, date: float) -> list[Machine]:
        """Describes each agent, other than one that is being drained or is cut off."""
        machines = []
        for agent_id, agent in self._agents.items():
            free = Lot.of(self._held[agent_id]).pool.free if agent_id in self._held else {}
            room = Room(agent_id, free, agent.attributes, maintenance_in=_maintenance_in(agent.window, date))
            if agent.is_active or free:
                machines.append(
                    Machine(room, most(agent.idle, free), most(agent.total, free), self.images[agent_id])
                )
        return machines

    def whole_agents(self) -> list[Room]:
        """Returns every agent as it would be with nothing on it, even one that is out of use just now."""
        return [Room(agent_id, agent.total, agent.attributes) for agent_id, agent in self._agents.items()]
