"""Recovers a Marathon app's command from the shell line that started the executor.

Marathon sends no payload. It starts the executor with `chmod ug+rx 'X' && exec 'X' CMD`.

So the agent's shell has read CMD before we do. It has cut `a && b` down to `a`, and filled in variables such
as $MESOS_SANDBOX with the executor's values. That has no lasting effect, and the whole text is still in the
ExecutorInfo, so the task's own shell can read it afresh.
"""

import re
from collections.abc import Sequence

from executor.mesos.shell_line import Call, refuse
from executor.mesos.shell_tokens import Expansion

_START = r"chmod ug\+rx ('[^']*') && exec \1"


def call_in(line: str) -> Call | None:
    """Returns the part of the line that is the app's `cmd`, or None if the line is not Marathon's."""
    found = re.search(_START, line)
    return Call.after(line, found.end()) if found else None


def whole_command(call: Call, flag_count: int, command: Sequence[str]) -> str | None:
    """Returns the app's `cmd` less our flags, if only a shell inside the task can do what it says. Returns
    None if `command`, which holds the words that the executor got after its flags, will do."""
    first = call.command_start(flag_count, command) if command else None
    if first is None:
        if call.has_more_commands or (
            command and any(Expansion.PATTERN in t.expansions for t in call.arguments)
        ):
            refuse("has changed `cmd` so that its command cannot be told from the executor's flags")
        return None
    words = call.arguments[first:]
    text = call.line[words[0].start :].strip()
    needs_shell = call.has_more_commands or re.match(r"\w+=", text) or any(word.expansions for word in words)
    return text if needs_shell else None
