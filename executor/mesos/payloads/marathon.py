"""Recovers a Marathon app's command from the shell line that started the executor.

Marathon sends no payload. It starts the executor with `chmod ug+rx 'X' && exec 'X' CMD`.

So the agent's shell has read CMD before we do. It has cut `a && b` down to `a`, and filled in variables such
as $MESOS_SANDBOX with the executor's values. The whole text is still in the ExecutorInfo.
"""

import re

from executor.mesos.payloads.text import WORD

_LINE = r"chmod ug\+rx ('[^']*') && exec \1 (.*)"
_QUOTED = r"""'[^']*'|\\."""
# Words and redirections, up to the first operator that ends a command.
_FIRST_COMMAND = rf"(?:{WORD}|[ \t]|[<>]&?)*+"


def whole_command(line: str, words_before: int, first_word: str) -> str | None:
    """The app's `cmd` less our flags, if only a shell inside the task can do what it says. None if the
    words that we were given will do, or if the agent's shell has already acted on the rest."""
    if not (found := re.search(_LINE, line, re.DOTALL)):
        return None
    if not (ours := re.match(rf"\s*(?:{WORD}\s+){{{words_before}}}", found[2], re.DOTALL)):
        return None
    text = found[2][ours.end() :].strip()
    # A variable among our flags may have stood for several words.
    if not text.startswith((first_word, "$", "'", '"')):
        return None
    first = re.match(_FIRST_COMMAND, text, re.DOTALL)
    assert first
    rest = text[first.end() :]
    # The other end of a pipe, or what follows a lone &, is running outside the task by now.
    if re.match(r"\|(?!\|)|&(?!&)", rest):
        return None
    needs_shell = rest or re.match(r"\w+=", text) or "$" in re.sub(_QUOTED, "", text)
    return text if needs_shell else None
