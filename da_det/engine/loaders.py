"""Building the training loader, from a YAML config or in a LazyConfig."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import torch
from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.utils import comm

from da_det.config import override_config
from da_det.data.batches.batch_size import split_batch
from da_det.data.batches.loader import DomainLoader, compute_repeat_factors
from da_det.data.batches.mapper import Mapper
from da_det.data.datasets import read_unlabelled_dataset
from da_det.data.domain_data import DomainData, load_domain_data
from da_det.data.images.intensity_range import attach_intensity_range
from da_det.data.images.tiles import split_into_tiles
from da_det.data.reading.shapes import add_box_polygon
from da_det.detectors import Detector, build_mapper
from da_det.domain_shift.estimation import estimate_domain_shift
from da_det.domain_shift.types import Survey
from da_det.engine.jobs import MethodJobs, merge_summaries
from da_det.errors import SetupError
from da_det.methods import METHODS, JobResult
from da_det.models.builder import load_detector
from da_det.structures import Batch, Record

logger = logging.getLogger(f"detectron2.{__name__}")


class ConfigLoader(DomainLoader):
    """The `DomainLoader` of a config, whose records carry the results of its methods' jobs.

    Attributes:
        jobs: those jobs. A trainer or `take_survey` runs them with the model in memory. If neither
            has, as in a resumed plain loop, they run before the first batch.
        job_results: their results, once they have run.
    """

    def __init__(self, cfg: CfgNode, data: DomainData, mapper: Mapper) -> None:
        """
        Args:
            cfg: the run's config.
            data: the run's records.
            mapper: any Detectron2 mapper, for all domains.
        """
        source = _prepare_source_records(cfg, data.training_source)
        targets = [target.records for target in data.targets]
        if not (source or targets):
            raise SetupError("DATASETS.TRAIN is empty. Name the labelled source images there.")
        seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
        target_sizes = ", ".join(str(len(records)) for records in targets) or "no"
        logger.info("Training on %d source and %s target images", len(source), target_sizes)
        super().__init__(
            [source, *targets],
            mapper,
            split_batch(cfg.SOLVER.IMS_PER_BATCH, cfg.DA.BATCH_RATIO, bool(source), bool(targets)),
            seed=seed,
            source_sampler=_build_source_sampler(cfg, source, seed),
            labelled=_prepare_labelled_records(cfg, data),
            labelled_fraction=cfg.DA.LABELLED.SHARE,
            num_workers=cfg.DATALOADER.NUM_WORKERS,
            device=cfg.MODEL.DEVICE,
        )
        self.cfg = cfg
        self.jobs = MethodJobs(cfg, data, cfg.OUTPUT_DIR)
        self.runs_jobs_on_start = True
        self.job_results: list[JobResult] = []

    def run_jobs(
        self, jobs: MethodJobs, get_initial_model: Callable[[], Detector], survey: Survey
    ) -> list[JobResult]:
        """Run jobs, attach their results to the target records, and return them.

        Args:
            jobs: `self.jobs`, or the same jobs with another cache directory.
            get_initial_model: returns the student in evaluation mode.
            survey: the domain-shift estimate.
        """
        return self._attach_results(jobs.run(get_initial_model, lambda: survey))

    def __iter__(self) -> Iterator[Batch]:
        if self.runs_jobs_on_start and self.jobs:
            get_initial_model = cache(lambda: load_detector(self.cfg, strict=False))
            self._attach_results(
                self.jobs.run(get_initial_model, lambda: self._take_survey(get_initial_model()))
            )
        yield from super().__iter__()

    def _take_survey(self, detector: Detector) -> Survey:
        if self.cfg.DA.SURVEY.IMAGES < 1:
            return Survey()
        return estimate_domain_shift(detector, self, self.cfg.DA.SURVEY.IMAGES, detector.is_trained)

    def _attach_results(self, results: list[JobResult]) -> list[JobResult]:
        self.runs_jobs_on_start = False
        self.job_results = results
        for label, line in merge_summaries(results).items():
            logger.info("%s: %s", label, line)
        for result in results:
            self.attach_to_targets(result.attachments)
            if result.target_indices:
                self.restrict_targets(result.target_indices)
            if result.sampling_labels and repeats_rare_classes(self.cfg):
                self.repeat_rare_classes(result.sampling_labels)
        return results


def build_domain_train_loader(
    cfg: CfgNode, mapper: Mapper | None = None, *, data: DomainData | None = None
) -> ConfigLoader:
    """Return what `build_detection_train_loader` does, with `DATASETS.TARGET` in each batch.

    Args:
        cfg: the run's config.
        mapper: any Detectron2 mapper, for all domains. By default, that of `cfg`.
        data: the run's records. By default, they are read from the datasets that `cfg` names.
    """
    if data is None:
        data = load_domain_data(override_config(cfg, {"DATASETS.TEST": []}))
    if mapper is None:
        mapper = build_mapper(cfg, is_train=True)
    return ConfigLoader(cfg, data, mapper)


def domain_train_loader(
    dataset: Sequence[Record],
    *,
    target: Sequence[str] | str,
    mapper: Mapper,
    total_batch_size: int,
    sampler: Iterable[int] | None = None,
    num_workers: int = 0,
    aspect_ratio_grouping: bool = False,
    ratio: Sequence[int] = (1, 1),
    seed: int | None = None,
) -> DomainLoader:
    """Replace `build_detection_train_loader` in a LazyConfig.

    Args:
        dataset: the source's records.
        target: as `DATASETS.TARGET`.
        mapper: any Detectron2 mapper, for all domains.
        total_batch_size: the number of source and target images, over all processes.
        sampler: an infinite sampler of source indices. By default, a shuffle.
        num_workers: the number of worker processes.
        aspect_ratio_grouping: accepted for compatibility. Batches are never grouped.
        ratio: as `DA.BATCH_RATIO`.
        seed: the seed of the shuffles and the augmentation. By default, a random one.
    """
    names = [target] if isinstance(target, str) else target
    targets = [
        attach_intensity_range(read_unlabelled_dataset(name).records, None) for name in names
    ]
    return DomainLoader(
        [list(dataset), *targets],
        mapper,
        split_batch(total_batch_size, ratio, bool(dataset), bool(targets)),
        seed=int(comm.shared_random_seed()) if seed is None else seed,
        source_sampler=sampler,
        num_workers=num_workers,
    )


def repeats_rare_classes(cfg: CfgNode) -> bool:
    """Return `DA.REPEAT_RARE_CLASSES` of `cfg`, with None resolved by its methods."""
    if cfg.DA.REPEAT_RARE_CLASSES is None:
        return any(METHODS[name].favours_common_classes for name in cfg.DA.METHODS)
    return cfg.DA.REPEAT_RARE_CLASSES


def _get_objects(record: Record) -> list[Record]:
    return [box for box in record["annotations"] if not box.get("iscrowd")]


def _prepare_source_records(cfg: CfgNode, records: list[Record]) -> list[Record]:
    if cfg.DA.TRAIN_ON_CROWDS:
        records = [
            record | {"annotations": [box | {"iscrowd": 0} for box in record["annotations"]]}
            for record in records
        ]
    if cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON:
        for record in records:
            for box in _get_objects(record):
                _check_annotation_fields(cfg, box, record.get("file_name"))
    if cfg.DA.KEEP_EMPTY_IMAGES or not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        return records
    return [record for record in records if _get_objects(record)]


def _check_annotation_fields(cfg: CfgNode, box: Record, file_name: str | None) -> None:
    for task, key in (("MASK", "segmentation"), ("KEYPOINT", "keypoints")):
        if cfg.MODEL[f"{task}_ON"] and key not in box:
            raise SetupError(
                f"A box in {file_name} has no {task.lower()}. Register a dataset that has them for "
                f"DATASETS.TRAIN, or set MODEL.{task}_ON False."
            )
    is_run_length_encoded = isinstance(box.get("segmentation"), dict)
    if is_run_length_encoded and cfg.MODEL.MASK_ON and cfg.INPUT.MASK_FORMAT == "polygon":
        raise SetupError(
            f"A mask in {file_name} is run-length encoded. Set INPUT.MASK_FORMAT bitmask."
        )


def _prepare_labelled_records(cfg: CfgNode, data: DomainData) -> list[Record]:
    if not data.labelled_training:
        return []
    fraction = cfg.DA.LABELLED.SHARE
    if not data.targets:
        raise SetupError("DA.LABELLED.SET needs DATASETS.TARGET, which is empty.")
    if not 0 < fraction <= 1:
        raise SetupError(f"DA.LABELLED.SHARE must be above 0 and at most 1; got {fraction}.")
    return split_into_tiles(
        record | {"annotations": [add_box_polygon(box) for box in record["annotations"]]}
        for record in data.labelled_training
    )


def _build_source_sampler(cfg: CfgNode, records: list[Record], seed: int) -> Iterable[int] | None:
    """Sample each source dataset in proportion to the square root of its size.

    Returns None if a plain shuffle is sufficient.
    """
    name = cfg.DATALOADER.SAMPLER_TRAIN
    if name not in ("TrainingSampler", "RepeatFactorTrainingSampler"):
        raise SetupError(
            "DATALOADER.SAMPLER_TRAIN must be TrainingSampler or RepeatFactorTrainingSampler; "
            f"got {name}."
        )
    domains = [record["domain"] for record in records]
    dataset_sizes = Counter(domains)
    is_uniform = name == "TrainingSampler" and not repeats_rare_classes(cfg)
    if not records or (is_uniform and len(dataset_sizes) == 1):
        return None
    sizes = torch.tensor([dataset_sizes[domain] for domain in domains])
    factors = (max(dataset_sizes.values()) / sizes).sqrt()
    if name == "RepeatFactorTrainingSampler":
        factors *= RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
            records, cfg.DATALOADER.REPEAT_THRESHOLD
        )
    elif not is_uniform:
        class_ids = [[box["category_id"] for box in _get_objects(record)] for record in records]
        factors *= compute_repeat_factors(class_ids)
    return RepeatFactorTrainingSampler(factors, seed=seed)
