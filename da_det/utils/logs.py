"""A command's log: everything goes to log.txt, and only da_det's warnings to the terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from da_det.utils.terminal import print_status

_LOGGER_NAMES = ("detectron2", "fvcore")


class _TerminalHandler(logging.Handler):
    """Prints each distinct warning of da_det once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.addFilter(logging.Filter("detectron2.da_det"))
        self.printed_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self.printed_messages:
            self.printed_messages.add(message)
            print_status(f"warning: {message}")


class _BufferHandler(logging.Handler):
    """Holds records until there is a log file."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


class _FileHandler(logging.FileHandler):
    """Raises a write error once, with the file name, instead of printing tracebacks."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
        self.has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self.has_failed:
            self.has_failed = True
            raise OSError(error.errno, error.strerror, self.baseFilename) from error

    def close(self) -> None:
        # Each record is flushed, so a failure here repeats the one that was raised.
        with suppress(OSError):
            super().close()


@contextmanager
def buffer_log() -> Iterator[None]:
    """Print warnings, and hold all records for the first `log_to_file` inside this block.

    A command reads its inputs before its output directory exists. With this context manager or
    decorator around the command, the warnings about those inputs also reach log.txt.
    """
    with _replace_handlers([_get_terminal_handler(), _BufferHandler()]):
        yield


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the log to the file `path`, and print only da_det's warnings on the terminal."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file_handler = _FileHandler(path)
    try:
        for handler in logging.getLogger("detectron2").handlers:
            if isinstance(handler, _BufferHandler):
                for record in handler.records:
                    file_handler.handle(record)
                handler.records.clear()
        with _replace_handlers([_get_terminal_handler(), file_handler]):
            yield
    finally:
        file_handler.close()


def _get_terminal_handler() -> logging.Handler:
    for handler in logging.getLogger("detectron2").handlers:
        if isinstance(handler, _TerminalHandler):
            return handler
    return _TerminalHandler()


@contextmanager
def _replace_handlers(handlers: list[logging.Handler]) -> Iterator[None]:
    with ExitStack() as cleanup:
        for name in _LOGGER_NAMES:
            logger = logging.getLogger(name)
            cleanup.callback(logger.setLevel, logger.level)
            cleanup.callback(setattr, logger, "handlers", logger.handlers)
            cleanup.callback(setattr, logger, "propagate", logger.propagate)
            logger.handlers = list(handlers)
            logger.propagate = False
            logger.setLevel(logging.INFO)
        yield
