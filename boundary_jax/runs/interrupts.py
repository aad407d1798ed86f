"""This module holds back Ctrl-C and SIGTERM while the weights are between two steps."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

log = logging.getLogger(__name__)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers the first signal until the block has ended. A second takes effect at once."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    taken = [number for number in numbers if signal.getsignal(number) is signal.default_int_handler]
    pending = False

    def hold(*_: object) -> None:
        nonlocal pending
        if pending:
            raise KeyboardInterrupt
        pending = True
        log.warning("Stopping once this step is safe. Interrupt again to stop now.")

    with ExitStack() as stack:
        for number in taken:
            stack.callback(signal.signal, number, signal.default_int_handler)
            signal.signal(number, hold)
        yield
    if pending:
        raise KeyboardInterrupt
