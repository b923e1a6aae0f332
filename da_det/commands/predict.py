"""`da-det predict`: detections in images and videos, as a COCO file and as pictures."""

import hashlib
import json
import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, count, islice
from pathlib import Path
from typing import Any

from detectron2.structures import Instances
from rich.console import Console
from rich.progress import track

from da_det.config import flatten_config, get_score_threshold
from da_det.data.images import ImageError, open_record
from da_det.data.images.hashing import hash_file, hash_files
from da_det.engine.output_directory import HARDWARE_KEYS
from da_det.errors import SetupError
from da_det.evaluation.matching import CONFIDENT_SCORE_THRESHOLD
from da_det.evaluation.tiled_inference import convert_to_coco
from da_det.models.builder import tune_allocator
from da_det.models.class_names import get_display_class_names
from da_det.models.model_spec import ModelSpec, resolve_model
from da_det.models.predictor import Predictor, apply_score_threshold
from da_det.planning.prediction_inputs import InputGroup, choose_preprocessing, read_input_groups
from da_det.reporting.drawing import draw_detections
from da_det.reporting.prediction_log import Json, PredictionLog, write_coco_file
from da_det.structures import Record
from da_det.utils.files import atomic_write
from da_det.utils.output_guard import guard_output_directory
from da_det.utils.paths import PathLike, as_list

logger = logging.getLogger(f"detectron2.{__name__}")

_COCO_NAME = "predictions.json"
_LOG_NAME = "predictions.unfinished"
_PICTURES_NAME = "pictures"
_HASH_BATCH_SIZE = 64
_ENTRY_KEYS = ("file_name", "input_key", "error", "warnings")  # Copied from a record to the log.


def predict(
    model: PathLike | None = None,
    *,
    images: PathLike | Sequence[PathLike],
    output: PathLike,
    threshold: float | None = None,
    draw: bool = True,
    every: int = 1,
    **options: Any,
) -> dict[str, Any]:
    """Write `predictions.json` and `pictures/` into `output`, and return a summary of them.

    The same call resumes a stopped job, from the first file that is unfinished or has changed.

    Args:
        model: a run directory, a checkpoint in one, or a model that a detector family opens.
        images: image files, videos, directories or datasets.
        output: the output directory.
        threshold: the minimum score for all classes. By default, a class has the threshold that
            is stored with the model. For a class without one, the file has every detection above
            the config's threshold, and the pictures show those that score at least 0.5.
        draw: whether to write `pictures/`.
        every: of a video's frames, take one in this many.
        options: the keyword arguments of `resolve_model`.
    """
    if every < 1:
        raise SetupError(f"every (--every) must be at least 1; got {every}.")
    input_names = as_list(images)
    groups = read_input_groups(input_names)
    spec = apply_score_threshold(resolve_model(model, **options), threshold)
    class_names = get_display_class_names(spec.config)
    default_threshold = CONFIDENT_SCORE_THRESHOLD if threshold is None else threshold
    draw_thresholds = [spec.score_thresholds.get(name, default_threshold) for name in class_names]
    paths = [path for group in groups for path in group.paths]
    directories = [directory for group in groups for directory in group.directories]

    with (
        guard_output_directory(
            output,
            [_COCO_NAME],
            inputs=[*input_names, *directories],
            records=[{"file_name": path} for path in paths],
        ) as output_directory,
        guard_output_directory(output, [_PICTURES_NAME] if draw else [], resume_marker=_LOG_NAME),
    ):
        tune_allocator(spec.config)
        predictor = Predictor(spec)
        preprocessing = [choose_preprocessing(spec.config, group) for group in groups]
        input_keys = _InputKeys(groups, preprocessing)
        job_digest = _compute_job_digest(spec, groups, [threshold, draw, every])
        log = PredictionLog(output_directory / _LOG_NAME, job_digest)
        pictures_directory = output_directory / _PICTURES_NAME
        entry_count = _discard_stale_entries(log, input_keys, pictures_directory)
        image_count = sum("image" in entry for entry in log)

        records = islice(_iter_records(groups, preprocessing, every, input_keys), entry_count, None)
        total = None if any(group.videos for group in groups) else len(paths)
        for record, instances in _iter_results(
            predictor, _show_progress(records, total, entry_count)
        ):
            entry = {key: record[key] for key in _ENTRY_KEYS if key in record}
            if instances is not None:
                image_count += 1
                entry |= _describe_detections(record, instances, image_count)
                if draw:
                    entry["picture"] = _get_picture_name(record, image_count, total)
                    picture_path = pictures_directory / entry["picture"]
                    _write_picture(picture_path, record, instances, class_names, draw_thresholds)
            log.append(entry)

        errors = {entry["file_name"]: entry["error"] for entry in log if "error" in entry}
        warnings = {entry["file_name"]: entry["warnings"] for entry in log if "warnings" in entry}
        if not image_count:
            log.path.unlink()
            first_error = next(iter(errors.values()), "")
            raise SetupError(f"None of the {len(paths)} files can be read. {first_error}")
        category_ids = _assign_category_ids(class_names, groups[0].category_ids)
        counts = write_coco_file(output_directory / _COCO_NAME, log, category_ids, class_names)
        log.path.unlink()
    return {
        "predictions": str(output_directory / _COCO_NAME),
        "pictures": str(pictures_directory) if draw else None,
        "images": image_count,
        "threshold": get_score_threshold(spec.config),
        "score_thresholds": dict(spec.score_thresholds),
        "detections": {name: counts[class_id] for class_id, name in enumerate(class_names)},
        "skipped": errors,
        "warnings": warnings,
        "unused": dict(sum((group.unused_counts for group in groups), Counter())),
        "window": next((keys["window"] for keys in preprocessing if keys["window"]), None),
        "tile": next((keys["tile"] for keys in preprocessing if keys["tile"]), 0),
    }


class _InputKeys(dict[str, str]):
    """By path, a file's content digest and its preprocessing. Each is computed on first use.

    Images are hashed in batches, since each batch is a transaction of the digests' database.
    """

    def __init__(self, groups: list[InputGroup], preprocessing: list[Json]) -> None:
        self.preprocessing: dict[str, Json] = {}
        self.batches: dict[str, tuple[str, ...]] = {}
        for group, keys in zip(groups, preprocessing, strict=True):
            self.preprocessing |= dict.fromkeys(group.paths, keys)
            image_paths = (record["file_name"] for record in group.images)
            for batch in batched(image_paths, _HASH_BATCH_SIZE, strict=False):
                self.batches |= dict.fromkeys(batch, batch)

    def __missing__(self, path: str) -> str:
        batch = self.batches.get(path, (path,))
        try:
            digests = hash_files(batch)
        except OSError:  # Decoding the file reports the cause.
            digests = {}
        for member in batch:
            self[member] = json.dumps([digests.get(member, ""), self.preprocessing[member]])
        return self[path]


def _compute_job_digest(spec: ModelSpec, groups: list[InputGroup], arguments: list[Any]) -> str:
    """Return a digest of everything that the results depend on, except the files' contents."""
    settings = {
        key: value
        for key, value in flatten_config(spec.config).items()
        if not key.startswith(HARDWARE_KEYS)
    }
    files = [[group.images, group.videos] for group in groups]
    job = [settings, hash_file(spec.weights), dict(spec.score_thresholds), files, arguments]
    return hashlib.sha256(json.dumps(job).encode()).hexdigest()


def _discard_stale_entries(
    log: PredictionLog, input_keys: _InputKeys, pictures_directory: Path
) -> int:
    """Remove the results from the first changed file on, and return how many entries remain."""
    entry_count = 0
    is_stale = False
    for entry in log:
        is_stale = is_stale or entry["input_key"] != input_keys[entry["file_name"]]
        if not is_stale:
            entry_count += 1
        elif "picture" in entry:
            (pictures_directory / Path(entry["picture"]).name).unlink(missing_ok=True)
    log.truncate(entry_count)
    return entry_count


def _iter_records(
    groups: list[InputGroup], preprocessing: list[Json], frame_stride: int, input_keys: _InputKeys
) -> Iterator[Record]:
    for group, keys in zip(groups, preprocessing, strict=True):
        for record in group.iter_records(frame_stride):
            yield record | keys | {"input_key": input_keys[record["file_name"]]}


def _show_progress(
    records: Iterable[Record], total: int | None, completed: int
) -> Iterable[Record]:
    console = Console(stderr=True)
    return track(
        records, "Detecting", total, completed, console=console, disable=not console.is_terminal
    )


def _iter_results(
    predictor: Predictor, records: Iterable[Record]
) -> Iterator[tuple[Record, Instances | None]]:
    """Yield each record in order, with its detections, or with None if it has no image.

    A record whose image cannot be read gets an "error".
    """
    pending_records: deque[Record] = deque()  # The predictor reads ahead to fill a batch.

    def has_image(record: Record) -> bool:
        return "error" not in record and "warnings" not in record

    def iter_mapped_records() -> Iterator[Record]:
        for record in records:
            pending_records.append(record)
            try:
                if has_image(record):
                    yield predictor.map_record(record)
            except (SetupError, ImageError) as error:
                record["error"] = str(error)

    def pop_records_without_image() -> Iterator[tuple[Record, None]]:
        while pending_records and not has_image(pending_records[0]):
            record = pending_records.popleft()
            if "error" in record:
                logger.warning(f"Skipped: {record['error']}")
            yield record, None

    for instances in predictor.detect(iter_mapped_records()):
        yield from pop_records_without_image()
        yield pending_records.popleft(), instances.to("cpu")
    yield from pop_records_without_image()


def _describe_detections(record: Record, instances: Instances, image_number: int) -> Json:
    """Return the COCO "image" and the "boxes" of a log entry. `image_number` counts from 1."""
    height, width = instances.image_size
    image = {"id": record.get("image_id", image_number), "file_name": record["file_name"]}
    if "frame" in record:
        image["frame"] = record["frame"]
    image |= {"width": width, "height": height}
    return {"image": image, "boxes": convert_to_coco(instances, None)}


def _get_picture_name(record: Record, image_number: int, total: int | None) -> str:
    digit_count = len(str(total)) if total else 7
    return f"{image_number:0{digit_count}d}_{Path(record['file_name']).stem[:50]}.jpg"


def _write_picture(
    path: Path,
    record: Record,
    instances: Instances,
    class_names: list[str],
    class_thresholds: list[float],
) -> None:
    box_thresholds = instances.scores.new_tensor(class_thresholds)[instances.pred_classes]
    is_drawn = instances.scores >= box_thresholds
    pil_image = draw_detections(
        open_record(record),
        instances.pred_boxes.tensor[is_drawn].tolist(),
        instances.pred_classes[is_drawn].tolist(),
        instances.scores[is_drawn].tolist(),
        class_names,
    )
    with atomic_write(path, durable=False) as file:
        pil_image.save(file, "JPEG", quality=90)


def _assign_category_ids(class_names: list[str], dataset_ids: dict[str, int]) -> list[int]:
    """Return each class's id in the dataset, matched by name. Other classes get unused ids.

    A model without class names is matched by order.
    """
    is_unnamed = class_names == [str(class_id) for class_id in range(len(dataset_ids))]
    if is_unnamed and not dataset_ids.keys() & class_names:
        return list(dataset_ids.values())
    unused_ids = count(max(dataset_ids.values(), default=0) + 1)
    return [dataset_ids[name] if name in dataset_ids else next(unused_ids) for name in class_names]
