"""Says why a job has nothing running, and decides when to give up on it."""

from executor.framework import attributes, placement
from executor.framework.master_api import Master
from executor.framework.offers import OfferBook
from executor.framework.placement import Demand, Room
from executor.framework.progress import Progress
from executor.framework.resources import OfferedResources
from executor.framework.wire import AgentsResponse
from isolators.base import log
from isolators.errors import Failure

# Agents take a moment to register with a new master, and a first offer to be made.
SETTLE_SECONDS = 2.0
_REPEAT_SECONDS = 30.0


class Waiting:
    """Explains why none of a job's instances runs, and gives up when `--wait` is over."""

    def __init__(
        self, progress: Progress, demand: Demand, offers: OfferBook, master: Master, limit: float | None
    ) -> None:
        self._progress, self._demand, self._offers, self._master = progress, demand, offers, master
        self._limit = limit
        self._since: float | None = None
        self._said, self._quiet_until = "", 0.0

    @property
    def has_explained(self) -> bool:
        return bool(self._said)

    def why(self, now: float) -> str:
        return self._offers.why_waiting(self._progress.waiting, now) if self._progress.waiting else ""

    def check(self, now: float, is_subscribed: bool) -> Failure | None:
        """Warns of why the job waits. Returns a Failure once it is time to give up, and else None.

        Time that instances spend queued behind the job's own running ones does not count."""
        if self._progress.live or not self._progress.waiting or not is_subscribed:
            self._since = None
            return None
        self._since = self._since or now
        if now - self._since < SETTLE_SECONDS:
            return None
        if self._limit is not None and now - self._since > self._limit:
            problem = f"no offer fitted within {self._limit:g} s: {self.why(now)}"
            return Failure(problem, "Ask for less, or wait longer.")
        is_new = not self._said and not self._progress.has_launched
        if is_new and self._limit is None and (never := self._why_never()):
            return Failure(never, "Ask for less, or use --wait DURATION if an agent is about to join.")
        if now >= self._quiet_until and (why := self.why(now)) != self._said:
            self._said, self._quiet_until = why, now + _REPEAT_SECONDS
            log.warning("waiting: %s (%s)", why, self._progress.job_id)
        return None

    def _why_never(self) -> str | None:
        try:
            known = self._master.ask({"type": "GET_AGENTS"}, AgentsResponse).get_agents
        except Failure:
            return None
        rooms = [
            Room(
                "",
                OfferedResources(agent.total_resources).free,
                attributes.from_wire(agent.agent_info.attributes, agent.agent_info.hostname),
            )
            for agent in known.agents
        ]
        why = placement.shortfall(self._demand, self._progress.waiting, rooms, "agent")
        return None if known.recovered_agents else why
