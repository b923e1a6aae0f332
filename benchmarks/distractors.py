#!/usr/bin/env python
"""Derive the `distractor` shift: the farm's source domain at dusk, with tomatoes in the trees.

The tomatoes are round and red like the apples, and are not labelled. A method that learns from its
own false positives loses accuracy here. The two splits show the same scenes with different
tomatoes, so the shift measures harm, not generalization.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

_DISTRACTORS_PER_IMAGE = 4
_DISTRACTOR_SIZES = (18, 32)  # pixels, about the range of the apples
_MIN_CROP_SIZE = 30
_GAMMA = 1.4  # dark enough for the survey to report an appearance shift
_COPIES = {"train": 3, "test": 2}  # of each scene


def load_tomato_crops(data_directory: Path) -> list[Image.Image]:
    """Return the crops of the tomatoes that are large and about as high as wide."""
    coco = json.loads((data_directory / "tomato/source_train.json").read_text())
    file_names = {image["id"]: image["file_name"] for image in coco["images"]}
    crops = []
    for annotation in coco["annotations"]:
        left, top, width, height = annotation["bbox"]
        if annotation.get("iscrowd") or width < _MIN_CROP_SIZE or not 0.85 < height / width < 1.15:
            continue
        path = data_directory / "tomato/source_train" / file_names[annotation["image_id"]]
        with Image.open(path) as image:
            crops.append(image.convert("RGB").crop((left, top, left + width, top + height)))
    return crops


def paste_distractors(
    image: Image.Image, boxes: list[list[float]], crops: list[Image.Image], rng: random.Random
) -> None:
    """Paste random `crops` into `image`, where they overlap none of the XYWH `boxes`."""
    occupied = list(boxes)
    for _ in range(100):
        if len(occupied) == len(boxes) + _DISTRACTORS_PER_IMAGE:
            return
        size = rng.randint(*_DISTRACTOR_SIZES)
        left = rng.randrange(image.width - size)
        top = rng.randrange(image.height - size)
        if any(x - size < left < x + w and y - size < top < y + h for x, y, w, h in occupied):
            continue
        mask = Image.new("L", (size, size))
        ImageDraw.Draw(mask).ellipse((1, 1, size - 2, size - 2), fill=255)
        crop = rng.choice(crops).resize((size, size))
        image.paste(crop, (left, top), mask.filter(ImageFilter.GaussianBlur(0.7)))
        occupied.append([left, top, size, size])


def write_distractor_shift(data_directory: Path, output_directory: Path) -> None:
    """Write orchard_train and orchard_test, each a directory and a COCO file.

    Args:
        data_directory: the benchmark data, with `farm` and `tomato`.
        output_directory: created if it does not exist.
    """
    coco = json.loads((data_directory / "farm/ground_test.json").read_text())
    crops = load_tomato_crops(data_directory)
    middle = len(crops) // 2
    gamma_table = [round(255 * (value / 255) ** _GAMMA) for value in range(256)] * 3
    for split, split_crops in (("train", crops[:middle]), ("test", crops[middle:])):
        rng = random.Random(split)
        image_directory = output_directory / f"orchard_{split}"
        image_directory.mkdir(parents=True, exist_ok=True)
        images = []
        annotations: list[dict[str, object]] = []
        for image_id, scene in enumerate(coco["images"] * _COPIES[split], start=1):
            apples = [x for x in coco["annotations"] if x["image_id"] == scene["id"]]
            with Image.open(data_directory / "farm/ground_test" / scene["file_name"]) as file:
                image = file.convert("RGB")
            paste_distractors(image, [x["bbox"] for x in apples], split_crops, rng)
            file_name = f"{image_id:04}.jpg"
            image.point(gamma_table).save(image_directory / file_name, quality=85)
            images.append(scene | {"id": image_id, "file_name": file_name})
            for apple in apples:
                annotations.append(apple | {"id": len(annotations) + 1, "image_id": image_id})
        content = {"images": images, "annotations": annotations, "categories": coco["categories"]}
        image_directory.with_suffix(".json").write_text(json.dumps(content))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the benchmark data directory")
    parser.add_argument("output", type=Path, help="the directory to write the shift to")
    arguments = parser.parse_args()
    write_distractor_shift(arguments.data, arguments.output)
