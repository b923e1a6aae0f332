"""Writing diagnostics to the log, metrics.json and TensorBoard."""

import logging

from detectron2.engine import HookBase, PeriodicWriter
from detectron2.utils.events import EventWriter, get_event_storage

logger = logging.getLogger(f"detectron2.{__name__}")

_SCORE_NAMES = ("selection_score", "start/selection_score", "h_divergence/image")
_MAX_HISTORY_LENGTH = 1000  # the largest window that Detectron2's writers read


class ScoreWriter(PeriodicWriter):
    """A `PeriodicWriter` that also writes after each new score and before each checkpoint.

    Writers see only the latest value of a scalar, and a resumed run starts with an empty storage.
    """

    def __init__(self, writers: list[EventWriter], checkpoint_period: int) -> None:
        """
        Args:
            writers: as for `PeriodicWriter`.
            checkpoint_period: as `SOLVER.CHECKPOINT_PERIOD`.
        """
        super().__init__(writers)
        self._checkpoint_period = checkpoint_period
        self._last_written_iteration = -1

    def after_step(self) -> None:
        iteration = self.trainer.iter
        latest = self.trainer.storage.latest()
        has_new_score = any(latest[name][1] == iteration for name in _SCORE_NAMES if name in latest)
        periods = (self._period, self._checkpoint_period, self.trainer.max_iter)
        if has_new_score or any((iteration + 1) % period == 0 for period in periods):
            self._write_once()

    def after_train(self) -> None:
        self._write_once()
        for writer in self._writers:
            writer.close()

    def _write_once(self) -> None:
        # A second write in one iteration makes CommonMetricPrinter divide by zero.
        if self._last_written_iteration != self.trainer.iter:
            self._last_written_iteration = self.trainer.iter
            for writer in self._writers:
                writer.write()


class HistoryLimitHook(HookBase):
    """Bounds the memory of the event storage, which keeps a million values of each scalar."""

    def after_step(self) -> None:
        for history in self.trainer.storage.histories().values():
            del history.values()[:-_MAX_HISTORY_LENGTH]


class MethodPrinter(EventWriter):
    """Logs discriminator accuracies and pseudo-label counts, which `CommonMetricPrinter` omits."""

    def write(self) -> None:
        storage = get_event_storage()
        values = {
            name: value
            for name, (value, iteration) in storage.latest_with_smoothing_hint().items()
            if name.startswith(("accuracy/", "pseudo_labels/")) and iteration == storage.iter
        }
        if values:
            log_values(storage.iter, values)


def log_values(iteration: int, values: dict[str, float]) -> None:
    """Log the scalars `values` of `iteration` on one line."""
    text = "  ".join(f"{name}: {value:.3f}" for name, value in values.items())
    logger.info("iter: %d  %s", iteration, text)
