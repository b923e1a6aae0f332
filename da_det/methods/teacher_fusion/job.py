"""The part of a teacher's job that follows labelling: caching, calibration and reliability."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from da_det.detectors import Detector, build_mapper
from da_det.evaluation.inference import iter_rank_inputs, run_inference
from da_det.methods.job import JobCache, JobContext, JobResult
from da_det.methods.teacher_fusion.calibration import TeacherCalibration, discount_uncalibrated
from da_det.methods.teacher_fusion.fusion import compute_consensus
from da_det.methods.teacher_fusion.method import RELIABILITY_KEY
from da_det.methods.teacher_fusion.reliability import DetectionPair, estimate_reliability
from da_det.structures import PSEUDO_LABEL_THRESHOLD, TEACHER_DETECTIONS_KEY, BoxTable, Record

MIN_FUSED_SCORE = 0.05
"""The score below which a detection is neither fused nor attached."""
_NUM_COMPARED_IMAGES = 200  # target images in which the teacher and the initial model are compared
_MAX_LISTED_CLASSES = 5


@dataclass(frozen=True)
class TeacherDetections:
    """A teacher's uncalibrated detections, with the student's class ids and ordered by image."""

    targets: Sequence[BoxTable]
    source: BoxTable  # in a sample of source images that the teacher did not train on
    source_ground_truth: BoxTable
    is_source_image_covered: Tensor | None = None  # (N,) bool, since a file may omit source images
    training_fingerprints: Sequence[str] = ()  # the labelled images that the teacher trained on
    target_indices: Sequence[Sequence[int]] = ()  # the images that it labelled, if not all

    def store(self, cache: JobCache) -> None:
        """Write the detections to `cache`. The names of the entries are a stored format."""
        cache.update(
            targets=[vars(table) for table in self.targets],
            source=vars(self.source),
            truth=vars(self.source_ground_truth),
            listed=self.is_source_image_covered,
            labelled_digests=list(self.training_fingerprints),
            target_indices=[list(indices) for indices in self.target_indices],
        )

    @classmethod
    def load(cls, cache: JobCache) -> Self:
        """Read what `store` wrote to `cache`."""
        return cls(
            targets=[BoxTable(**columns) for columns in cache["targets"]],
            source=BoxTable(**cache["source"]),
            source_ground_truth=BoxTable(**cache["truth"]),
            is_source_image_covered=cache.get("listed"),
            training_fingerprints=cache.get("labelled_digests", ()),
            target_indices=cache.get("target_indices", ()),
        )

    @staticmethod
    def is_stored(cache: JobCache) -> bool:
        """Return whether `cache` holds detections."""
        return "targets" in cache


def build_teacher_result(
    name: str,
    context: JobContext,
    cache: JobCache,
    source_sample: Sequence[Record],
    get_initial_model: Callable[[], Detector],
    initial_detections: Sequence[BoxTable] = (),
) -> JobResult:
    """Calibrate a teacher's cached detections, and attach those of its reliable classes.

    Args:
        name: the teacher's name in the plan.
        context: the run's config and data.
        cache: holds the `TeacherDetections`, and receives the reliability.
        source_sample: the records of `TeacherDetections.source`.
        get_initial_model: as in `Job.run`.
        initial_detections: for each target, the initial model's boxes in all images that the
            teacher labelled. If given, the consensus of both models is attached.
    """
    class_names = context.cfg.DA.CLASSES
    detections = _calibrate_detections(TeacherDetections.load(cache), len(class_names))
    if "reliability" not in cache:
        if "classes" in cache:  # a run of 0.4.0, which used each class fully or not at all
            values = [float(class_id in cache["classes"]) for class_id in range(len(class_names))]
        else:
            values = _compare_with_student(
                detections, get_initial_model(), context, source_sample, initial_detections
            )
        cache.update(reliability=values)
    reliability = cache["reliability"]

    summary = {"Teacher": f"{name}: {_describe_reliability(reliability, class_names)}"}
    is_used = torch.tensor(reliability) > 0
    is_fully_used = torch.tensor(reliability) == 1
    if not is_used.any():
        return JobResult(summary)

    def select_used_boxes(table: BoxTable) -> BoxTable:
        return table[is_used[table.label]].filter_by_score(MIN_FUSED_SCORE)

    tables = teacher_tables = [select_used_boxes(table) for table in detections.targets]
    if initial_detections:
        tables = [
            select_used_boxes(compute_consensus(table, initial, torch.tensor(reliability)))
            for table, initial in zip(teacher_tables, initial_detections, strict=True)
        ]
    return JobResult(
        summary,
        attachments={
            TEACHER_DETECTIONS_KEY: tables,
            RELIABILITY_KEY: [
                [reliability] * len(target.records) for target in context.data.targets
            ],
        },
        sampling_labels=[table.filter_by_score(PSEUDO_LABEL_THRESHOLD) for table in tables],
        teacher_detections=[table[is_fully_used[table.label]] for table in teacher_tables],
        training_fingerprints=detections.training_fingerprints,
        target_indices=detections.target_indices,
    )


def _calibrate_detections(detections: TeacherDetections, num_classes: int) -> TeacherDetections:
    ground_truth = detections.source_ground_truth
    calibration = TeacherCalibration.fit(detections.source, ground_truth, num_classes)
    return replace(
        detections,
        targets=[
            discount_uncalibrated(calibration.apply(table), ground_truth)
            for table in detections.targets
        ],
        source=calibration.apply(detections.source),
    )


def _compare_with_student(
    detections: TeacherDetections,
    student: Detector,
    context: JobContext,
    source_sample: Sequence[Record],
    initial_detections: Sequence[BoxTable],
) -> list[float]:
    """Return the teacher's reliability for each class."""
    mapper = build_mapper(context.cfg)
    target_sample, teacher_target = _sample_targets(detections, context)
    if initial_detections:
        initial = replace(detections, targets=initial_detections)
        _, student_target = _sample_targets(initial, context)
    else:
        student_target = run_inference(student, iter_rank_inputs(target_sample, mapper))
    ground_truth = detections.source_ground_truth
    source_sample = source_sample if len(ground_truth) else []
    student_source = run_inference(student, iter_rank_inputs(source_sample, mapper))
    if detections.is_source_image_covered is not None:
        student_source = student_source[detections.is_source_image_covered[student_source.image]]
    reliability = estimate_reliability(
        DetectionPair(teacher_target, student_target),
        DetectionPair(detections.source, student_source),
        ground_truth,
        len(context.cfg.DA.CLASSES),
    )
    return reliability.tolist()


def _sample_targets(
    detections: TeacherDetections, context: JobContext
) -> tuple[list[Record], BoxTable]:
    """Return evenly spaced target records, and the teacher's detections re-indexed to them."""
    targets = context.data.targets
    count_per_target = max(_NUM_COMPARED_IMAGES // len(targets), 1)
    labelled_indices = detections.target_indices or [range(len(x.records)) for x in targets]
    records: list[Record] = []
    tables = []
    for target, table, indices in zip(targets, detections.targets, labelled_indices, strict=True):
        count = min(count_per_target, len(indices))
        for sample_index in range(count):
            index = indices[sample_index * len(indices) // count]
            rows = table[table.image == index]
            tables.append(replace(rows, image=torch.full_like(rows.image, len(records))))
            records.append(target.records[index])
    return records, BoxTable.cat(tables)


def _describe_reliability(reliability: Sequence[float], class_names: Sequence[str]) -> str:
    groups: dict[str, list[str]] = {"used for": [], "partly used for": [], "not used for": []}
    for value, class_name in zip(reliability, class_names, strict=True):
        if value == 1:
            groups["used for"].append(class_name)
        elif value > 0:
            groups["partly used for"].append(class_name)
        else:
            groups["not used for"].append(class_name)
    parts = []
    for decision, names in groups.items():
        if len(names) > _MAX_LISTED_CLASSES:
            parts.append(f"{decision} {len(names)} classes")
        elif names:
            parts.append(f"{decision} {', '.join(names)}")
    if groups["not used for"]:
        parts[-1] += ", where it misses or contradicts the initial model's best boxes"
    return "; ".join(parts)
