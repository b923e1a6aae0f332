"""`da-det demo`: training and adaptation on generated images."""

from collections.abc import Sequence
from typing import Any

from da_det.commands.adapt import adapt
from da_det.data.images.synthetic import write_shapes
from da_det.planning.teacher_choice import NO_TEACHER
from da_det.utils.files import write_file
from da_det.utils.output_guard import guard_output_directory
from da_det.utils.paths import PathLike
from da_det.utils.terminal import print_status

_MARKER_NAME = ".demo"
_DIRECTORY_NAMES = ("images", "run")


def demo(output: PathLike = "output/demo", overrides: Sequence[Any] = ()) -> dict[str, Any]:
    """Train a small detector on clear shapes, and `adapt` it to a directory of hazy ones.

    Labelled test images measure the result afterwards. They affect neither model selection nor
    the verdict.

    Args:
        output: the directory for `images/` and `run/`. An earlier demo there is resumed.
        overrides: KEY, VALUE, KEY, VALUE, ...
    """
    with guard_output_directory(output, _DIRECTORY_NAMES, resume_marker=_MARKER_NAME) as directory:
        write_file(directory / _MARKER_NAME, "")
        image_directory = directory / "images"
        print_status(f"Drawing clear and hazy images in {image_directory}\n")
        source_labels = write_shapes(image_directory / "clear", 300, hazy=False, seed=0)
        target_labels = write_shapes(image_directory / "hazy", 300, hazy=True, seed=1)
        target_labels.unlink()
        test_labels = [
            str(write_shapes(image_directory / "clear_test", 100, hazy=False, seed=2)),
            str(write_shapes(image_directory / "hazy_test", 100, hazy=True, seed=3)),
        ]
        # Training from random weights needs a higher learning rate than `adapt` plans.
        solver_overrides = ["SOLVER.IMS_PER_BATCH", 8, "SOLVER.BASE_LR", 0.01]
        return adapt(
            config="demo.yaml",
            source=source_labels,
            target=image_directory / "hazy",
            output=directory / "run",
            teacher=NO_TEACHER,  # the demo downloads nothing
            steps=300,
            devices=1,
            overrides=[*solver_overrides, "DATASETS.TEST", test_labels, *overrides],
        )
