"""Handling interruptions."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handle_interrupts(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Use `handler` for SIGINT and SIGTERM. Outside the main thread this has no effect."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
