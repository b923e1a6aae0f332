"""The `suggest` command: target images to label, with pre-labels to correct."""

import io
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from da_det.data.datasets import attach_preprocessing, read_unlabelled_dataset
from da_det.data.images import (
    find_unreadable_images,
    inspect_image,
    open_record,
    read_high_bit_depth_values,
)
from da_det.data.images.hashing import compute_image_fingerprints
from da_det.detectors import Detector, build_mapper
from da_det.errors import SetupError
from da_det.evaluation.inference import sample_records
from da_det.evaluation.tiled_inference import run_tiled_inference
from da_det.models.builder import load_detector, tune_allocator
from da_det.models.class_names import get_display_class_names
from da_det.models.model_spec import ModelSpec, resolve_model
from da_det.planning.finished_run import FinishedRun, read_finished_run
from da_det.planning.tiling import choose_tile_size
from da_det.reporting import prelabels
from da_det.selection.active_learning import build_prelabels, choose_images
from da_det.selection.label_checks import (
    PRELABEL_RECORD_NAME,
    exclude_training_images,
    record_prelabels,
)
from da_det.selection.near_duplicates import group_by_appearance, group_near_duplicates
from da_det.structures import BoxTable, Record
from da_det.utils.files import write_file
from da_det.utils.output_guard import guard_output_directory
from da_det.utils.paths import PathLike, as_list
from da_det.utils.terminal import print_status

_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_POOL_IMAGES_PER_SUGGESTION = 20
_MIN_POOL_IMAGES = 200
_OUTPUT_NAMES = (
    prelabels.IMAGE_DIRECTORY,
    prelabels.COCO_FILE,
    prelabels.TASKS_FILE,
    prelabels.INTERFACE_FILE,
    PRELABEL_RECORD_NAME,
)


def suggest(
    model: PathLike | None = None,
    *,
    output: PathLike,
    count: int = 20,
    target: PathLike | Sequence[PathLike] = (),
    **model_options: Any,
) -> dict[str, Any]:
    """Copy the target images that are most worth labelling into `output`, with pre-labels.

    Args:
        model: a directory of `adapt`, `sweep` or `compare`, whose two models choose together, or
            any single model.
        output: the output directory.
        count: the number of images, which several targets share equally.
        target: the images to choose from. By default, the targets of that run.
        model_options: with `model`, the arguments of `resolve_model`.

    Returns:
        "images", the chosen files; "candidates", the number of images that they were chosen from;
        "boxes", the number of pre-labels; "labels", the COCO file; and "compare", the command that
        measures both models on the corrected labels, or "" for a single model.
    """
    if count < 1:
        raise SetupError(f"--count must be at least 1; got {count}.")
    run = read_finished_run(model) if model else None
    specs = run.resolve_models(**model_options) if run else []
    specs = specs or [resolve_model(model, **model_options)]
    target_paths = [str(path) for path in as_list(target)]
    if run and not target_paths:
        target_paths = list(run.datasets.targets.values())
    if not target_paths:
        raise SetupError("Name the images to choose from by --target.")
    datasets = [read_unlabelled_dataset(path).records for path in target_paths]

    all_records = [record for records in datasets for record in records]
    with guard_output_directory(
        output, _OUTPUT_NAMES, inputs=target_paths, records=all_records
    ) as output_directory:
        tune_allocator(specs[-1].config)
        detectors = [load_detector(spec.config) for spec in specs]
        pools = _sample_pools(datasets, specs[-1], _collect_fingerprints(run, detectors), count)
        pool_size = sum(map(len, pools))
        if not pool_size:
            raise SetupError(
                f"{', '.join(target_paths)} has no readable image that is not yet labelled."
            )
        with Console(stderr=True).status(f"Detecting in {pool_size:,} images"):
            rankings = [_rank_images(pool, specs, detectors, count) for pool in pools if pool]
        # Each target contributes its best image in turn.
        chosen = [x[rank] for rank in range(count) for x in rankings if rank < len(x)][:count]
        if len(chosen) < count:
            print_status(f"Only {len(chosen)} of {pool_size:,} images are not near-duplicates.")
        _export_images(output_directory, chosen, get_display_class_names(specs[-1].config))

    command = [
        "da-det",
        "compare",
        str(model),
        "--labelled",
        "CORRECTED",
        "--output",
        "NEW_DIRECTORY",
    ]
    return {
        "images": [record["file_name"] for record, _ in chosen],
        "candidates": pool_size,
        "boxes": sum(len(boxes) for _, boxes in chosen),
        "labels": str(output_directory / prelabels.COCO_FILE),
        "compare": shlex.join(command) if len(specs) > 1 else "",
    }


def _collect_fingerprints(run: FinishedRun | None, detectors: Sequence[Detector]) -> list[str]:
    """Return the fingerprints of the images that trained a model or that `run` has labels for."""
    fingerprints = [x for detector in detectors for x in detector.training_fingerprints]
    for path in run.datasets.labelled if run else ():
        if os.path.exists(path):
            fingerprints += compute_image_fingerprints(read_unlabelled_dataset(path).records)
    return fingerprints


def _sample_pools(
    datasets: Sequence[list[Record]], spec: ModelSpec, labelled_fingerprints: list[str], count: int
) -> list[list[Record]]:
    """Return a sample of the readable, unlabelled images of each dataset, ready for inference."""
    pool_size = max(_POOL_IMAGES_PER_SUGGESTION * count, _MIN_POOL_IMAGES) // len(datasets)
    pools = []
    for records in datasets:
        pool = sample_records([attach_preprocessing(spec.config, records)], max(pool_size, count))
        pool = [record for record in pool if not find_unreadable_images([record])]
        pool = exclude_training_images(pool, labelled_fingerprints)
        tile_size = choose_tile_size(spec.config, pool)
        pools.append([record | {"tile": tile_size} for record in pool])
    return pools


def _rank_images(
    records: list[Record], specs: Sequence[ModelSpec], detectors: Sequence[Detector], count: int
) -> list[tuple[Record, BoxTable]]:
    """Return up to `count` of `records` with their pre-labels, the most informative first."""
    mappers = [build_mapper(spec.config) for spec in specs]
    tables = [
        run_tiled_inference(detector, records, mapper, low_confidence=True)
        for detector, mapper in zip(detectors, mappers, strict=True)
    ]
    groups = group_near_duplicates(group_by_appearance(records, mappers[0]), BoxTable.cat(tables))
    # A single model is compared with an empty table, which favours images with many objects.
    other_table = tables[1] if len(tables) > 1 else BoxTable.cat([])
    first_boxes = tables[0].split_by_image(len(records))
    last_boxes = tables[-1].split_by_image(len(records))
    return [
        (records[index], build_prelabels(first_boxes[index], last_boxes[index]))
        for index in choose_images(tables[0], other_table, groups, count)
    ]


def _export_images(
    output_directory: Path, chosen: Sequence[tuple[Record, BoxTable]], class_names: Sequence[str]
) -> None:
    images = []
    copies = []
    used_stems: set[str] = set()
    for record, boxes in chosen:
        content, suffix = _encode_for_browser(record)
        file_name = _reserve_stem(Path(record["file_name"]).stem, used_stems) + suffix
        path = output_directory / prelabels.IMAGE_DIRECTORY / file_name
        write_file(path, content)
        copies.append({"file_name": str(path)})
        images.append(prelabels.ExportedImage(file_name, *inspect_image(str(path)).size, boxes))
    record_prelabels(output_directory, copies, [image.boxes for image in images], class_names)
    prelabels.write_prelabels(output_directory, images, class_names)


def _encode_for_browser(record: Record) -> tuple[bytes, str]:
    """Return the content and suffix of the file, or of a PNG if a browser cannot display it."""
    path = Path(record["file_name"])
    if path.suffix.lower() in _BROWSER_SUFFIXES and read_high_bit_depth_values(str(path)) is None:
        return path.read_bytes(), path.suffix
    buffer = io.BytesIO()
    open_record(record).save(buffer, "PNG")
    return buffer.getvalue(), ".png"


def _reserve_stem(stem: str, used_stems: set[str]) -> str:
    """Return `stem`, numbered if it is in the case-folded `used_stems`, and add it to those."""
    unique_stem = stem
    number = 1
    while unique_stem.casefold() in used_stems:
        number += 1
        unique_stem = f"{stem}_{number}"
    used_stems.add(unique_stem.casefold())
    return unique_stem
