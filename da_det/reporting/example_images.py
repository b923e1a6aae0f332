"""The example images of a page: those in which two sets of boxes differ most."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from da_det.data.images import ImageError, open_record
from da_det.reporting.box_changes import BoxChanges, choose_crop, draw_changes
from da_det.reporting.page import encode_data_url
from da_det.structures import Record

Sample = tuple[Record, BoxChanges]
"""An image, and how its two sets of boxes differ."""


@dataclass(frozen=True)
class ExampleImage:
    """One image, drawn once with each set of boxes."""

    file_name: str
    is_cropped: bool
    gained_count: int
    lost_count: int
    before_url: str
    after_url: str


def draw_example_images(
    samples: Iterable[Sample], class_names: Sequence[str], max_count: int
) -> list[ExampleImage]:
    """Draw the readable images whose boxes differ most.

    Args:
        samples: the images to choose from.
        class_names: the name of each class id.
        max_count: the maximum number of images.
    """
    examples: list[ExampleImage] = []
    for record, changes in sorted(samples, key=lambda sample: -sample[1].magnitude):
        if len(examples) == max_count:
            break
        try:
            image = open_record(record)
        except ImageError:
            continue
        crop = choose_crop(changes, image.size)
        before, after = draw_changes(image, crop, changes, class_names)
        example = ExampleImage(
            file_name=Path(record["file_name"]).name,
            is_cropped=crop != (0, 0, *image.size),
            gained_count=len(changes.gained),
            lost_count=len(changes.lost),
            before_url=_encode_jpeg_url(before),
            after_url=_encode_jpeg_url(after),
        )
        examples.append(example)
    return examples


def _encode_jpeg_url(image: Image.Image) -> str:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85, subsampling=0)  # Subsampling would blur thin lines.
    return encode_data_url("image/jpeg", stream.getvalue())
