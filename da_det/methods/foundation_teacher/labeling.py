"""Training the foundation teacher on a run's labelled images, and labelling its targets."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from da_det.data.batches.loader import compute_repeat_factors
from da_det.data.domain_data import DomainData
from da_det.data.holdout import split_holdout
from da_det.data.images.hashing import compute_image_fingerprints
from da_det.data.images.tiles import split_into_tiles
from da_det.domain_shift.types import Survey
from da_det.errors import SetupError
from da_det.evaluation.inference import (
    build_ground_truth_table,
    gather_tables,
    sample_indices,
    sample_records,
)
from da_det.methods.foundation_teacher.backbone import FrozenBackbone
from da_det.methods.foundation_teacher.model import FoundationDetector, TrainingCrop
from da_det.methods.foundation_teacher.views import (
    CROP_PATCHES,
    ImageReader,
    PatchScale,
    SourceAugmentation,
    jitter_lighting,
    sample_crop,
)
from da_det.methods.teacher_fusion.job import TeacherDetections
from da_det.methods.teacher_fusion.progress import track_progress
from da_det.structures import BoxTable, Record
from da_det.utils.seeding import use_seed

logger = logging.getLogger(f"detectron2.{__name__}")

_SEED = 0  # fixed, so that the trials of a sweep share one teacher
_NUM_CALIBRATION_IMAGES = 60
_MAX_CALIBRATION_FRACTION = 0.2
_NUM_SCALE_IMAGES = 64  # source images whose box sizes give the scale
_NUM_STYLE_REFERENCES = 32
_CROPS_PER_LABELLED_TARGET = 5
# The teacher's work is proportional to the student's, so that it adds a bounded fraction to a run.
_SOURCE_SAMPLES_PER_CROP = 4
_TARGET_PIXELS_PER_PATCH = 256
_MIN_HEAD_STEPS = 200
_MAX_HEAD_STEPS = 3000
_MIN_TARGET_IMAGES = 100


@dataclass(frozen=True)
class TeacherSchedule:
    """The amount of work of a foundation teacher."""

    num_head_steps: int
    num_source_crops: int
    num_target_crops: int  # of labelled target images
    num_target_images: list[int]  # to label, for each target


def split_calibration_sample(data: DomainData) -> tuple[list[Record], list[Record]]:
    """Return the source records of `data` that train the teacher, and those that calibrate it."""
    return split_holdout(data.training_source, _NUM_CALIBRATION_IMAGES, _MAX_CALIBRATION_FRACTION)


class TargetLabeller:
    """Trains a `FoundationDetector` and runs it. Of the target's annotations, it reads only those
    in `labelled_training`."""

    def __init__(self, cfg: CfgNode, data: DomainData, survey: Survey) -> None:
        """
        Args:
            cfg: the student's config.
            data: the run's records.
            survey: the domain-shift estimate.
        """
        self._cfg = cfg
        self._data = data
        self._options = cfg.DA.FOUNDATION_TEACHER
        self._reader = ImageReader(cfg)
        self._training_source, self._calibration_source = split_calibration_sample(data)
        self._labelled_targets = split_into_tiles(data.labelled_training)
        with use_seed(_SEED):
            allows_bfloat16 = cfg.DA.BFLOAT16 is not False
            backbone = FrozenBackbone(self._options.BACKBONE, cfg.MODEL.DEVICE, allows_bfloat16)
            self.detector = FoundationDetector(backbone, len(data.class_names))

        count_per_target = math.ceil(_NUM_STYLE_REFERENCES / len(data.targets))
        self._references = []
        for target in data.targets:
            images = map(
                self._reader.read_pixels, sample_records([target.records], count_per_target)
            )
            self._references.append([pixels.byte() for pixels in images if pixels is not None])
            if not self._references[-1]:
                raise SetupError(f"No sampled image of {target.path} can be read. See the log.")
        self._augmentation = SourceAugmentation(cfg, survey, self._references)
        _, scale_sample = split_holdout(self._training_source, _NUM_SCALE_IMAGES, max_fraction=0)
        self.scale = PatchScale.from_samples(
            map(self._reader.read_labelled, scale_sample),
            [images[0][0].numel() for images in self._references],
            survey,
            self._options.MAX_PATCHES,
        )

    def build_schedule(self, num_student_steps: int, scale: PatchScale) -> TeacherSchedule:
        """Return the work for a run of `num_student_steps`, in which images are seen at `scale`."""
        source_ratio, target_ratio = self._cfg.DA.BATCH_RATIO
        num_samples = num_student_steps * self._cfg.SOLVER.IMS_PER_BATCH
        num_source_samples = num_samples * source_ratio // (source_ratio + target_ratio)
        num_head_steps = num_source_samples // _SOURCE_SAMPLES_PER_CROP
        num_head_steps = min(max(num_head_steps, _MIN_HEAD_STEPS), _MAX_HEAD_STEPS)
        num_head_steps = self._options.STEPS or num_head_steps

        backbone = self.detector.backbone
        crop_bytes = CROP_PATCHES**2 * backbone.bytes_per_patch
        max_crops = max(self._options.CACHE_MB * 2**20 // crop_bytes, 2)
        num_target_crops = _CROPS_PER_LABELLED_TARGET * len(self._labelled_targets)
        num_target_crops = min(num_target_crops, num_head_steps, max_crops // 2)
        num_source_crops = min(num_head_steps, max_crops - num_target_crops)

        samples_per_target = (num_samples - num_source_samples) / len(self._data.targets)
        num_target_images = []
        for index, target in enumerate(self._data.targets):
            pixels = self._references[index][0]
            num_patches = math.prod(scale.get_grid_size(pixels, scale.targets[index]))
            patches_per_sample = pixels[0].numel() / _TARGET_PIXELS_PER_PATCH
            count = round(samples_per_target * min(patches_per_sample / num_patches, 1))
            count = self._options.TARGET_IMAGES or max(
                count, _MIN_TARGET_IMAGES, self._cfg.DA.SELECTION.IMAGES
            )
            num_target_images.append(min(count, len(target.records)))
        return TeacherSchedule(
            num_head_steps, num_source_crops, num_target_crops, num_target_images
        )

    def label_targets(self) -> TeacherDetections:
        """Train the head, and return its detections. Every process must call it."""
        schedule = self.build_schedule(self._cfg.SOLVER.MAX_ITER, self.scale)
        logger.info("Foundation teacher: %s, %s", schedule, self.scale)
        training_records = self._train_head(schedule)
        tables = []
        target_indices = []
        for index, target in enumerate(self._data.targets):
            # These include the images of the verdict, which are sampled in the same order.
            indices = sorted(sample_indices(len(target.records), schedule.num_target_images[index]))
            target_indices.append(indices)
            patch_size = self.scale.targets[index]
            tables.append(self.detect_objects(target.records, indices, patch_size, target.name))
        source = self._calibration_source
        return TeacherDetections(
            targets=tables,
            source=self.detect_objects(source, range(len(source)), self.scale.source, "the source"),
            source_ground_truth=build_ground_truth_table(source),
            training_fingerprints=compute_image_fingerprints([*training_records, *source]),
            target_indices=target_indices,
        )

    def detect_objects(
        self, records: Sequence[Record], indices: Sequence[int], patch_size: float, name: str
    ) -> BoxTable:
        """Return the detections of all processes in the `records` at `indices`.

        Args:
            records: the images of one domain.
            indices: those to label, which become the table's `image` column.
            patch_size: that domain's entry in `self.scale`.
            name: the domain's name in the progress bar.
        """
        shard = indices[comm.get_rank() :: comm.get_world_size()]
        tables = []
        for index in track_progress(shard, f"Labelling {name}", len(shard)):
            pixels = self._reader.read_pixels(records[index])
            if pixels is not None:
                grid_size = self.scale.get_grid_size(pixels, patch_size)
                tables.append(self.detector.detect_objects(pixels, grid_size, index))
        return gather_tables(tables)

    def measure_cost(self) -> Callable[[int], float]:
        """Time each kind of work, and return seconds as a function of the student's steps.

        The survey may yet find smaller objects, so each target image counts with the most patches.
        """
        records = self._training_source[:2]
        crops = self._encode_source(records)
        crop_seconds = _measure_seconds(lambda: self._encode_source(records)) / len(records)
        step_seconds = _measure_seconds(lambda: self.detector.train_head(crops, [], 2)) / 2
        finest_scale = replace(self.scale, targets=[0.0] * len(self._data.targets))
        target_seconds = self._measure_image_seconds(finest_scale.targets[0])
        calibration_seconds = self._measure_image_seconds(self.scale.source)
        calibration_seconds *= len(self._calibration_source)

        def estimate_seconds(num_student_steps: int) -> float:
            schedule = self.build_schedule(num_student_steps, finest_scale)
            num_crops = schedule.num_source_crops + schedule.num_target_crops
            training_seconds = num_crops * crop_seconds + schedule.num_head_steps * step_seconds
            labelling_seconds = sum(schedule.num_target_images) * target_seconds
            return training_seconds + calibration_seconds + labelling_seconds

        return estimate_seconds

    def _measure_image_seconds(self, patch_size: float) -> float:
        pixels = self._references[0][0]
        grid_size = self.scale.get_grid_size(pixels, patch_size)
        return _measure_seconds(lambda: self.detector.detect_objects(pixels, grid_size, 0))

    def _train_head(self, schedule: TeacherSchedule) -> list[Record]:
        """Train, and return the records that were used. The features are freed on return."""
        with use_seed(_SEED):
            source = _sample_balanced(self._training_source, schedule.num_source_crops)
            source_crops = self._encode_source(
                track_progress(source, "Extracting the teacher's features", len(source))
            )
            targets = _sample_balanced(self._labelled_targets, schedule.num_target_crops)
            target_crops = [self._encode_labelled_target(record) for record in targets]
            self.detector.train_head(source_crops, target_crops, schedule.num_head_steps)
        if comm.get_world_size() > 1:  # training on a GPU is not deterministic
            weights = {key: value.cpu() for key, value in self.detector.head.state_dict().items()}
            self.detector.head.load_state_dict(comm.all_gather(weights)[0])
        return [*source, *targets]

    def _encode_source(self, records: Iterable[Record]) -> list[TrainingCrop]:
        crops = []
        for record in records:
            augmented = self._augmentation.apply(self._reader.read_labelled(record))
            crops.append(self._encode_crop(augmented, self.scale.source))
        return crops

    def _encode_labelled_target(self, record: Record) -> TrainingCrop:
        image = self._reader.read_labelled(record)
        image["image"] = jitter_lighting(image["image"])
        return self._encode_crop(image, self.scale.targets[record["domain"] - 1])

    def _encode_crop(self, image: Record, patch_size: float) -> TrainingCrop:
        allows_flip = self._cfg.INPUT.RANDOM_FLIP == "horizontal"
        return self.detector.encode_crop(*sample_crop(image, patch_size, allows_flip))


def _sample_balanced(records: Sequence[Record], count: int) -> list[Record]:
    """Return `count` records, favouring rare classes. None repeats before all were drawn."""
    class_ids = []
    for record in records:
        objects = [box for box in record["annotations"] if not box.get("iscrowd")]
        class_ids.append([box["category_id"] for box in objects])
    sample: list[Record] = []
    while len(sample) < count:
        batch_size = min(count - len(sample), len(records))
        indices = compute_repeat_factors(class_ids).multinomial(batch_size)
        sample += [records[index] for index in indices.tolist()]
    return sample


def _measure_seconds(function: Callable[[], object]) -> float:
    function()  # the first call also prepares kernels
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time
