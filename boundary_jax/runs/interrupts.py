"""Holding Ctrl-C and SIGTERM back while the weights are between two steps."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """The first signal takes effect once the block has ended, and a second at once."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    taken = [number for number in numbers if signal.getsignal(number) is signal.default_int_handler]
    pending = False

    def hold(*_: object) -> None:
        nonlocal pending
        if pending:
            raise KeyboardInterrupt
        pending = True
        log.warning("Stopping once this step is safe. Interrupt again to stop now.")

    try:
        for number in taken:
            signal.signal(number, hold)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.default_int_handler)
    if pending:
        raise KeyboardInterrupt
