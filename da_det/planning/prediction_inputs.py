"""The images and video frames on which `predict` runs, and their preprocessing."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from PIL import Image

from da_det.data.datasets import read_dataset
from da_det.data.images import ImageError
from da_det.data.images.intensity_range import choose_intensity_range
from da_det.data.images.video import iter_frames
from da_det.data.reading.file_index import FOREIGN_SUFFIXES
from da_det.data.reading.records import Dataset
from da_det.data.unused_counts import count_unused
from da_det.errors import SetupError
from da_det.planning.tiling import NUM_PROBE_IMAGES, choose_tile_size
from da_det.structures import Record
from da_det.utils.paths import PathLike


@dataclass
class InputGroup:
    """Files that share an intensity range and a tile size. All paths are absolute."""

    images: list[Record] = field(default_factory=list)
    videos: list[str] = field(default_factory=list)
    """Videos and multi-page TIFF files."""
    category_ids: dict[str, int] = field(default_factory=dict)
    """The dataset's own id of each class name, if the output is to keep those."""
    unused_counts: Counter[str] = field(default_factory=Counter)
    directories: set[str] = field(default_factory=set)
    """The directories that were scanned for these files."""

    @property
    def paths(self) -> list[str]:
        return [record["file_name"] for record in self.images] + self.videos

    def iter_records(self, frame_stride: int) -> Iterator[Record]:
        """Yield the images, and then one in `frame_stride` frames of each video.

        A video's frames may be followed by a record with its "warnings", or with its "error".
        """
        yield from self.images
        for path in self.videos:
            warnings: list[str] = []
            try:
                frames = iter_frames(path, None, frame_stride, on_warning=warnings.append)
                for frame_index, frame in frames:
                    yield {"file_name": path, "frame": frame_index, "decoded_image": frame}
            except ImageError as error:
                yield {"file_name": path, "error": str(error)}
            if warnings:
                yield {"file_name": path, "warnings": warnings}


def read_input_groups(names: Sequence[PathLike]) -> list[InputGroup]:
    """Return a group for each directory, dataset or video, and for consecutive single images.

    Each file occurs once. A COCO or registered dataset keeps its ids if it is the only input.

    Args:
        names: paths and registered dataset names.
    """
    if not names:
        raise SetupError("images is empty. Pass image files, videos or directories.")
    groups: list[InputGroup] = []
    seen_paths: set[str] = set()
    previous_was_image = False
    for name in names:
        path = os.path.abspath(os.path.expanduser(name))
        dataset = _read_input(str(name), path)
        is_image = [record["file_name"] for record in dataset.records] == [path]
        if not (is_image and previous_was_image):
            groups.append(InputGroup())
        previous_was_image = is_image

        group = groups[-1]
        keeps_ids = len(names) == 1 and all("image_id" in record for record in dataset.records)
        for record in dataset.records:
            image_path = os.path.abspath(record["file_name"])
            if image_path not in seen_paths:
                seen_paths.add(image_path)
                group.images.append({"file_name": image_path})
                if keeps_ids:
                    group.images[-1]["image_id"] = record["image_id"]
        group.videos += [video for video in dataset.clips if video not in seen_paths]
        seen_paths.update(dataset.clips)
        if keeps_ids:
            group.category_ids = dataset.category_ids
        group.unused_counts.update(count_unused(dataset))
        group.directories |= dataset.directories
    return groups


def choose_preprocessing(cfg: CfgNode, group: InputGroup) -> dict[str, Any]:
    """Return the record keys "window" and "tile" that the model of `cfg` needs for `group`."""
    frames = list(_sample_frames(group.videos, NUM_PROBE_IMAGES))
    window = choose_intensity_range(frames + group.images, cfg.DA.WINDOW, cfg.DA.FITTED_WINDOW)
    sample = frames + group.images[:: len(group.images) // NUM_PROBE_IMAGES + 1]
    tile_size = choose_tile_size(cfg, [record | {"window": window} for record in sample])
    return {"window": window, "tile": tile_size}


def _read_input(name: str, path: str) -> Dataset:
    suffix = Path(path).suffix.lower()
    if suffix in FOREIGN_SUFFIXES and suffix in Image.registered_extensions():
        # A directory's reader only counts files of these formats, but the user named this one.
        return Dataset([{"file_name": path}], [])
    return read_dataset(name, labels=False)


def _sample_frames(videos: list[str], count: int) -> Iterator[Record]:
    """Yield about `count` frames, evenly spaced over `videos`."""
    sampled_videos = videos[:: len(videos) // count + 1]
    for path in sampled_videos:
        with suppress(ImageError):
            # Inference decodes each video again, and reports its warnings then.
            frames = iter_frames(path, count // len(sampled_videos), on_warning=lambda _: None)
            for _, frame in frames:
                yield {"file_name": path, "decoded_image": frame}
