"""The worker processes of a data loader."""

import multiprocessing.context
import os
import signal
import sys
import threading
from typing import Any


def build_loader_options(num_workers: int, device: str) -> dict[str, Any]:
    """Return the arguments of a `DataLoader` with `num_workers`, for a model on `device`."""
    options: dict[str, Any] = {
        "num_workers": num_workers,
        "collate_fn": list,
        "pin_memory": device.startswith("cuda"),
    }
    if num_workers and sys.platform == "linux":
        options["multiprocessing_context"] = _create_worker_context()
        options["worker_init_fn"] = _ignore_external_signals
    return options


def _create_worker_context() -> multiprocessing.context.BaseContext:
    """Return a fork context whose processes start with SIGTERM blocked.

    Libraries can start threads in a fork before `worker_init_fn` runs. Those inherit this mask.
    """

    class WorkerProcess(multiprocessing.context.ForkProcess):
        def start(self) -> None:
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            try:
                super().start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    class WorkerContext(multiprocessing.context.ForkContext):
        Process = WorkerProcess

    return WorkerContext()


def _ignore_external_signals(_worker_id: int) -> None:
    """Let only the parent process stop this worker.

    SIGINT and a scheduler's SIGTERM reach the whole process group, but the trainer must finish its
    step before it saves.
    """

    def exit_on_parent_signal() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_on_parent_signal, daemon=True).start()
