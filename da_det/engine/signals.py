"""Deferring SIGTERM and SIGINT until a run can save a checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def handle_stop_signals(callback: Callable[[int], object]) -> Iterator[None]:
    """Call `callback` with the signal number instead of exiting. A second SIGINT interrupts."""

    def handle_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT:
            signal.signal(signal_number, signal.default_int_handler)
        callback(signal_number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only it can set handlers
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield
