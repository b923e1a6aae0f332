"""The progress of training, as a bar or as status lines."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from detectron2.engine import HookBase
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from da_det.utils.terminal import print_status


@contextmanager
def create_progress_hook(title: str, alone: bool = True) -> Iterator[HookBase]:
    """Yield a trainer hook that shows the progress of training.

    Args:
        title: the text before the bar.
        alone: whether this is the only job on the terminal. Otherwise, no bar is drawn.
    """
    console = Console(stderr=True)
    columns = TextColumn(title, markup=False), BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not (alone and console.is_terminal)) as bar:
        yield _ProgressHook(bar, title)


class _ProgressHook(HookBase):
    """Updates the bar. If that is disabled, prints a line at each checkpoint instead."""

    def __init__(self, bar: Progress, title: str) -> None:
        self.bar = bar
        self.title = title
        self.task_id = bar.add_task("", total=None)
        self.start_time = 0.0

    def after_step(self) -> None:
        completed_steps = self.trainer.iter + 1
        total_steps = self.trainer.max_iter
        timed_steps = completed_steps - self.trainer.start_iter - 1
        text = f"step {completed_steps:,} of {total_steps:,}"
        if timed_steps:
            seconds_per_step = (time.monotonic() - self.start_time) / timed_steps
            remaining_seconds = round(seconds_per_step * (total_steps - completed_steps))
            text += f", {timedelta(seconds=remaining_seconds)} left"
        else:
            # The first step also scores the initial model, so it is not timed.
            self.start_time = time.monotonic()
        self.bar.update(
            self.task_id, total=total_steps, completed=completed_steps, description=text
        )
        is_periodic = completed_steps % self.trainer.cfg.SOLVER.CHECKPOINT_PERIOD == 0
        if self.bar.disable and (is_periodic or completed_steps == total_steps):
            print_status(f"{self.title}: {text}")
