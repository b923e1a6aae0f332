"""A progress bar for a teacher's work before training."""

import logging
from collections.abc import Iterable

from detectron2.utils import comm
from rich.console import Console
from rich.progress import track

logger = logging.getLogger(f"detectron2.{__name__}")


def track_progress[T](images: Iterable[T], title: str, num_images: int) -> Iterable[T]:
    """Yield `images`, of which there are `num_images`, and show `title` in the log and a bar."""
    logger.info("%s: %d images", title, num_images)
    console = Console(stderr=True)
    is_visible = console.is_terminal and comm.is_main_process()
    return track(images, title, num_images, console=console, transient=True, disable=not is_visible)
