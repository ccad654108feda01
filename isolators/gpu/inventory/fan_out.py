"""Asks several questions at once, each in a child of its own, so that one that hangs holds up no other."""

import select
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from isolators.base.child import Child, Message, Send
from isolators.errors import LOOK_IN_DMESG, Failure

M = TypeVar("M", bound=Message)
_LONGEST_WAIT = 86400


def fan_out(
    questions: Sequence[Callable[[Send], None]], doing: str, answer: type[M], patience: float
) -> list[M | Failure | None]:
    """Runs each question in a child, and returns its answer, its failure, or None if it stayed silent.

    The driver serves the children partly in turn, so `patience` starts anew whenever a child answers."""
    with ExitStack() as stack:
        children = [stack.enter_context(Child(question, doing, answer)) for question in questions]
        waiting, poller = {child.fd: child for child in children}, select.poll()
        answers: dict[int, M | Failure] = {}
        for fd in waiting:
            poller.register(fd, select.POLLIN)
        while len(answers) < len(children) and (ready := poller.poll(min(patience, _LONGEST_WAIT) * 1000)):
            for fd, _ in ready:
                try:
                    for message in waiting[fd].read():
                        answers[fd] = message
                except Failure as failure:
                    answers[fd] = failure
                except EOFError:
                    answers[fd] = Failure(f"the process that was to {doing} crashed", LOOK_IN_DMESG)
                if fd in answers:
                    poller.unregister(fd)
        return [answers.get(child.fd) for child in children]
