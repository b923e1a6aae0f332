"""Synthetic datasets of geometric shapes, clear or hazy, for the demo and the tests."""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_NUM_VERTICES_BY_CLASS = {"disc": 24, "square": 4, "triangle": 3}
_HAZE_COLOUR = np.array([215, 205, 185])


def write_shapes(directory: Path, count: int, hazy: bool, seed: int, size: int = 64) -> Path:
    """Write a dataset, and return the path of its COCO file, which is next to `directory`.

    Args:
        directory: receives the images.
        count: the number of images.
        hazy: whether to blend each image with a haze of random density.
        seed: the seed of the random generator.
        size: the side of the square images, in pixels.
    """
    generator = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    images = []
    annotations: list[dict] = []
    for image_id in range(1, count + 1):
        pixels, objects = _generate_scene(generator, size)
        if hazy:
            transmission = generator.uniform(0.15, 0.7)
            pixels = transmission * pixels + (1 - transmission) * _HAZE_COLOUR
        file_name = f"{image_id:05d}.png"
        Image.fromarray(pixels.astype(np.uint8)).save(directory / file_name)
        images.append({"id": image_id, "file_name": file_name, "width": size, "height": size})
        for annotation in objects:
            annotations.append(annotation | {"image_id": image_id, "id": len(annotations) + 1})
    categories = [
        {"id": category_id, "name": name}
        for category_id, name in enumerate(_NUM_VERTICES_BY_CLASS, 1)
    ]
    content = {"images": images, "annotations": annotations, "categories": categories}
    labels_path = directory.with_name(f"{directory.name}.json")
    labels_path.write_text(json.dumps(content))
    return labels_path


def _generate_scene(generator: np.random.Generator, size: int) -> tuple[np.ndarray, list[dict]]:
    """Draw bright shapes on a dark texture, at most one in each quadrant.

    Returns:
        The (size, size, 3) pixels, and the shapes' COCO annotations.
    """
    texture = generator.integers(0, 110, (6, 6, 3), dtype=np.uint8)
    image = Image.fromarray(texture).resize((size, size), Image.Resampling.BICUBIC)
    annotations = []
    for quadrant in generator.permutation(4)[: generator.integers(1, 5)]:
        class_id = int(generator.integers(len(_NUM_VERTICES_BY_CLASS)))
        num_vertices = list(_NUM_VERTICES_BY_CLASS.values())[class_id]
        radius = generator.uniform(0.13, 0.21) * size
        quadrant_origin = np.array(divmod(quadrant, 2)) * size / 2
        centre = quadrant_origin + generator.uniform(radius, size / 2 - radius, 2)
        angles = (2 * np.arange(num_vertices) + 1) * math.pi / num_vertices
        vertices = centre + radius * np.stack([np.sin(angles), np.cos(angles)], axis=1)
        polygon = vertices.flatten().round(1).tolist()
        ImageDraw.Draw(image).polygon(polygon, fill=tuple(generator.integers(130, 256, 3)))
        box = [*vertices.min(axis=0), *np.ptp(vertices, axis=0)]
        annotations.append(
            {
                "category_id": class_id + 1,
                "bbox": np.round(box, 1).tolist(),
                "area": float(box[2] * box[3]),
                "segmentation": [polygon],
                "iscrowd": 0,
            }
        )
    return np.asarray(image), annotations
