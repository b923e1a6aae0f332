"""Obtaining an external teacher's detections, from a model or from a file of predictions."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torchvision.ops import batched_nms

from da_det.config import get_num_classes
from da_det.data.batches.scale_jitter import resize_image
from da_det.data.images.hashing import get_file_name
from da_det.data.predictions import Predictions
from da_det.detectors import build_mapper
from da_det.errors import SetupError
from da_det.evaluation.inference import build_ground_truth_table, iter_rank_inputs, run_inference
from da_det.evaluation.matching import Matches
from da_det.methods.job import JobContext
from da_det.methods.teacher_fusion.job import TeacherDetections
from da_det.methods.teacher_fusion.progress import track_progress
from da_det.structures import BoxTable, Record

logger = logging.getLogger(f"detectron2.{__name__}")

_INPUT_SCALES = (0.5, 0.7, 1.0, 1.4)  # relative to the teacher's test size
_MIN_AP50_GAIN = 1.0  # required of the next larger scale, which doubles the inference time
_NUM_SCALE_SEARCH_IMAGES = 32
_NMS_IOU = 0.6


def read_teacher_detections(
    path: str, context: JobContext, source_sample: Sequence[Record]
) -> TeacherDetections:
    """Read a COCO file of predictions.

    Args:
        path: the file, which must list every target image.
        context: the run's config and data.
        source_sample: the labelled source images on which the teacher is evaluated.
    """
    data = context.data
    predictions = Predictions(path, data.targets[0].path, context.cfg.DA.CLASSES)
    target_files = [get_file_name(record) for target in data.targets for record in target.records]
    source_files = [get_file_name(record) for record in data.source]
    matches = predictions.match_files(target_files, source_files)
    for file_name in target_files:
        if file_name not in matches:
            raise SetupError(
                f"{path} does not list {file_name}, whose objects would be treated as negatives. "
                "List every target image, including those without boxes."
            )

    def read_table(records: Sequence[Record]) -> BoxTable:
        table = predictions.build_table(records, matches)
        return _map_to_student_classes(table, predictions.classes, context.cfg)

    is_covered = torch.tensor(
        [get_file_name(record) in matches for record in source_sample], dtype=torch.bool
    )
    ground_truth = build_ground_truth_table(source_sample)
    return TeacherDetections(
        targets=[read_table(target.records) for target in data.targets],
        source=read_table(source_sample),
        source_ground_truth=ground_truth[is_covered[ground_truth.image]],
        is_source_image_covered=is_covered,
    )


def compute_teacher_detections(
    teacher_cfg: CfgNode, context: JobContext, source_sample: Sequence[Record]
) -> TeacherDetections:
    """Run a teacher model, at the input scale that is best on the source.

    Args:
        teacher_cfg: the teacher's config.
        context: the run's config and data.
        source_sample: the labelled source images on which the teacher is evaluated.
    """
    student_classes = list(context.cfg.DA.CLASSES)
    teacher = context.load_detector(teacher_cfg)
    mapper = build_mapper(teacher_cfg)
    teacher.set_class_prompts(student_classes)
    if not teacher.classes and get_num_classes(teacher_cfg) != len(student_classes):
        raise SetupError(
            f"The teacher {context.cfg.DA.OUTSIDE_TEACHER.MODEL} has no class names. Add them "
            "with `da-det export --classes`."
        )

    def detect_objects(records: Sequence[Record], scale: float, title: str) -> BoxTable:
        inputs = (
            record | {"image": resize_image(record["image"], scale)}
            for record in track_progress(
                iter_rank_inputs(records, mapper), title, len(records) // comm.get_world_size()
            )
        )
        table = run_inference(teacher, inputs)
        return _map_to_student_classes(table, teacher.classes or student_classes, context.cfg)

    scale = _choose_input_scale(detect_objects, source_sample[:_NUM_SCALE_SEARCH_IMAGES])
    logger.info("The teacher's input is %g times its test size.", scale)
    return TeacherDetections(
        targets=[
            detect_objects(target.records, scale, "Labelling the target")
            for target in context.data.targets
        ],
        source=detect_objects(source_sample, scale, "Scoring the teacher"),
        source_ground_truth=build_ground_truth_table(source_sample),
        training_fingerprints=teacher.training_fingerprints,
    )


def _choose_input_scale(
    detect_objects: Callable[[Sequence[Record], float, str], BoxTable], records: Sequence[Record]
) -> float:
    """Increase the scale while AP50 on the labelled `records` improves, or is still near 0."""
    best_scale = 1.0
    if not records:
        return best_scale
    best_ap50 = 0.0
    ground_truth = build_ground_truth_table(records)
    for scale in _INPUT_SCALES:
        detections = detect_objects(records, scale, f"Trying the teacher at {scale} times its size")
        ap50 = Matches.from_tables(detections, ground_truth).compute_mean_ap50()
        logger.info("At %g times its test size, the teacher has %.1f AP50.", scale, ap50)
        if ap50 > best_ap50 + _MIN_AP50_GAIN:
            best_scale = scale
            best_ap50 = ap50
        elif best_ap50 > 0:
            break
    return best_scale


def _map_to_student_classes(
    table: BoxTable, teacher_classes: Sequence[str], cfg: CfgNode
) -> BoxTable:
    """Match classes by name and `DA.CLASS_MAP`, order by image, and apply per-class NMS."""
    student_ids = {name.casefold(): class_id for class_id, name in enumerate(cfg.DA.CLASSES)}
    class_map = {str(old).casefold(): str(new).casefold() for old, new in cfg.DA.CLASS_MAP}
    names = [name.casefold() for name in teacher_classes]
    class_ids = [student_ids.get(class_map.get(name, name), -1) for name in names]
    table = replace(table, label=torch.tensor(class_ids, dtype=torch.long)[table.label])
    table = table[table.label >= 0]
    num_images = int(table.image.max()) + 1 if len(table) else 0
    return BoxTable.cat(
        rows[batched_nms(rows.boxes, rows.score, rows.label, _NMS_IOU)]
        for rows in table.split_by_image(num_images)
    )
