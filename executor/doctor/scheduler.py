"""Checks that the team's scheduler answers, on a machine that has one."""

from collections.abc import Iterator

from executor.doctor.findings import Finding
from executor.scheduler.whereabouts import has_teams_scheduler


def teams_scheduler() -> Iterator[Finding]:
    if has_teams_scheduler():
        from executor.scheduler.client.choosing import teams

        welcome = teams().welcome
        detail = f"the team's, of gpuexec {welcome.version}, runs jobs on {welcome.master or 'this host'}"
        yield Finding("scheduler", "ok", detail)
