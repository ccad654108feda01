"""Does work on the shared store in a child, so that a store that hangs costs only a bounded wait."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from isolators.base.child import Child, Message, Send
from isolators.errors import LOOK_IN_DMESG, Failure

_TICK_SECONDS = 0.02

Tick = Callable[[], None]
"""Tells the parent that the store has just answered."""


class _Alive(Message):
    is_done: bool = False


def no_answer(patience: float) -> Failure:
    return Failure(f"it has given no answer for {patience:g} s", "Check its mount and server.")


def watched(
    work: Callable[[Send, Tick], None], messages: Any, patience: float, on_life: Tick = lambda: None
) -> Iterator[Any]:
    """Yields the messages that `work` sends. Raises its Failure, or one for `patience` seconds of silence."""

    def serve(send: Send) -> None:
        ticked = time.monotonic()

        def tick() -> None:
            nonlocal ticked
            if time.monotonic() - ticked >= _TICK_SECONDS:
                ticked = time.monotonic()
                send(_Alive())

        work(send, tick)
        send(_Alive(is_done=True))

    with Child(serve, "use it", messages | _Alive) as child:
        try:
            for message in child.messages(patience):
                on_life()
                if not isinstance(message, _Alive):
                    yield message
                elif message.is_done:
                    return
        except TimeoutError as error:
            raise no_answer(patience) from error
    raise Failure("the process that was reading it has died", LOOK_IN_DMESG)
