"""Cityscapes and Foggy Cityscapes as boxes, read from the official downloads."""

import hashlib
import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from da_det.data.reading.file_index import DatasetPath
from da_det.data.reading.format_registry import register_format
from da_det.data.reading.records import XYXY, Dataset, Record
from da_det.errors import SetupError
from da_det.utils.files import atomic_write, get_cache_directory

logger = logging.getLogger(f"detectron2.{__name__}")

CLASSES = ["person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"]
_LABEL_IDS = [24, 25, 26, 27, 28, 31, 32, 33]
_CLEAR_SUFFIX = "_leftImg8bit.png"
_FOGGY_SUFFIXES = {beta: f"_leftImg8bit_foggy_beta_{beta}.png" for beta in (0.005, 0.01, 0.02)}

VARIANTS = {
    "cityscapes_detection": ("leftImg8bit", [_CLEAR_SUFFIX]),
    "foggy_cityscapes": ("leftImg8bit_foggy", [_FOGGY_SUFFIXES[0.02]]),
    "foggy_cityscapes_all": ("leftImg8bit_foggy", list(_FOGGY_SUFFIXES.values())),
}
"""The image directory and the file name suffixes of each registered dataset."""


def load_cityscapes(variant: str, split: str) -> list[Record]:
    """Return one record per scene and fog density, from `$DETECTRON2_DATASETS/cityscapes`.

    A group of objects has "iscrowd" and "is_group" set. The voc07 protocol counts it as an object.

    Args:
        variant: a key of `VARIANTS`.
        split: "train" or "val".
    """
    root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser() / "cityscapes"
    directory_name, suffixes = VARIANTS[variant]
    image_directory = root / directory_name / split
    pairs = {}
    for scene in _list_scenes(image_directory, suffixes):
        label_file = root / "gtFine" / split / f"{scene}_gtFine_instanceIds.png"
        for suffix in suffixes:
            pairs[image_directory / (scene + suffix)] = label_file
    for path in [*pairs.values(), *pairs]:
        if not path.is_file():
            raise _build_missing_download_error(f"{path} is missing")
    return _build_records(pairs)


@register_format("Cityscapes", order=10)
def read_cityscapes(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """Read any directory of the downloads. Clear images take precedence over foggy ones."""
    root = dataset_path.with_counterpart if "gtFine" in dataset_path.path.parts else dataset_path
    images = [image for image in root.images if "_leftImg8bit" in image]
    images = [image for image in images if image.endswith(_CLEAR_SUFFIX)] or images
    expected_pairs = {Path(image): _get_label_file(image) for image in images}
    pairs = {image: path for image, path in expected_pairs.items() if path.is_file()}
    if not pairs:
        return None
    if not load_annotations:
        return Dataset([{"file_name": image} for image in images], [])
    dataset = Dataset(_build_records(pairs), list(CLASSES))
    dataset.label_files.update(map(str, pairs.values()))
    dataset.mark_unused("polygon files", dataset_path.find_files("_polygons.json"))
    for image, label_file in expected_pairs.items():
        if image not in pairs:
            dataset.add_issue(str(image), f"{label_file} is missing.")
    return dataset


def _get_label_file(image: str) -> Path:
    """Return the instanceIds file. Each download may have been extracted to its own directory."""
    path = re.sub(r"_leftImg8bit[^/]*$", "_gtFine_instanceIds.png", image)
    return Path(re.sub(r"/leftImg8bit(_trainvaltest)?(_foggy\w*)?(?=/)", r"/gtFine\1", path))


def _build_records(pairs: dict[Path, Path]) -> list[Record]:
    """Return a record for each image in `pairs`, which maps an image to its label file."""
    label_files = list(dict.fromkeys(pairs.values()))
    scenes = dict(zip(label_files, _load_scenes(label_files), strict=True))
    records = []
    for image, label_file in pairs.items():
        scene = scenes[label_file]
        annotations = [box | {"bbox_mode": XYXY} for box in scene["boxes"]]
        for annotation in annotations:
            if annotation["iscrowd"]:
                annotation["is_group"] = True
        records.append(
            {
                "file_name": str(image),
                "image_id": image.stem,
                "height": scene["height"],
                "width": scene["width"],
                "annotations": annotations,
            }
        )
    return records


def _list_scenes(image_directory: Path, suffixes: list[str]) -> list[str]:
    """Return scene names such as aachen/aachen_000000_000019."""
    scenes = set()
    for suffix in suffixes:
        for image in image_directory.glob(f"*/[!.]*{suffix}"):
            scenes.add(f"{image.parent.name}/{image.name.removesuffix(suffix)}")
    if not scenes:
        raise _build_missing_download_error(f"{image_directory} holds no CITY/*{suffixes[-1]}")
    return sorted(scenes)


def _build_missing_download_error(message: str) -> SetupError:
    return SetupError(
        f"{message}. Extract the Cityscapes downloads in $DETECTRON2_DATASETS/cityscapes, "
        "as datasets/README.md shows."
    )


def _load_scenes(label_files: list[Path]) -> list[dict[str, Any]]:
    """Return `extract_boxes` of each file, cached outside the dataset, which may be read-only.

    The cache key covers the path, size and modification time of every file.
    """
    signatures = []
    for path in label_files:
        status = path.stat()
        signatures.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    digest = hashlib.sha256(json.dumps(signatures).encode()).hexdigest()
    cache_file = get_cache_directory() / f"cityscapes-v1-{digest}.json"
    with suppress(OSError, ValueError):
        return json.loads(cache_file.read_bytes())
    logger.info("Extracting boxes from %d label images into %s", len(label_files), cache_file)
    with ThreadPoolExecutor() as pool:
        scenes = list(pool.map(extract_boxes, label_files))
    try:
        with atomic_write(cache_file) as stream:
            stream.write(json.dumps(scenes).encode())
    except OSError as error:
        logger.warning("Cannot cache the boxes (%s). Set XDG_CACHE_HOME to keep them.", error)
    return scenes


def extract_boxes(label_file: Path) -> dict[str, Any]:
    """Return the "height", "width" and "boxes" of the instanceIds image `label_file`.

    A pixel value of 1000 or more is one instance of the label value // 1000. A smaller value is a
    group. As in Detectron2, a box spans the first to the last pixel index, and an empty box is
    dropped.
    """
    from scipy.ndimage import find_objects  # Slow to import, and unused by other formats.

    try:
        with Image.open(label_file) as image:
            instance_ids = np.asarray(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise SetupError(f"Cannot read {label_file}: {error}. Extract gtFine again.") from error
    boxes = []
    for instance_id, slices in enumerate(find_objects(instance_ids), 1):
        is_group = instance_id < 1000
        label_id = instance_id if is_group else instance_id // 1000
        if slices is None or label_id not in _LABEL_IDS:
            continue
        rows, columns = slices
        box = [columns.start, rows.start, columns.stop - 1, rows.stop - 1]
        if box[0] < box[2] and box[1] < box[3]:
            class_id = _LABEL_IDS.index(label_id)
            boxes.append({"bbox": box, "category_id": class_id, "iscrowd": int(is_group)})
    return {"height": instance_ids.shape[0], "width": instance_ids.shape[1], "boxes": boxes}
