"""All images of a run, read once and passed to every stage."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from detectron2.config import CfgNode

from da_det.data.datasets import (
    attach_preprocessing,
    build_evaluation_dataset,
    merge_labelled_datasets,
    read_labelled_dataset,
    read_unlabelled_dataset,
)
from da_det.data.holdout import split_holdout
from da_det.data.images.hashing import (
    compute_image_fingerprints,
    find_identical_files,
    match_fingerprints,
)
from da_det.data.images.tiles import split_into_tiles
from da_det.data.reading.records import Dataset
from da_det.data.target_assignment import assign_target
from da_det.errors import SetupError
from da_det.structures import SOURCE_DOMAIN, Record


@dataclass(frozen=True)
class DatasetNames:
    """The paths or registered names of the datasets of a run."""

    source: Sequence[str] = ()
    targets: Mapping[str, str] = field(default_factory=dict)
    """The dataset of each target, by the name of the target."""
    labelled: Mapping[str, str] = field(default_factory=dict)
    """Labelled target images that score, each with the name of its target, or "" to infer it."""
    labelled_training: str = ""
    """Labelled images of the first target that only train."""
    source_holdout: str = ""
    """Labelled source images that only score."""
    test: Sequence[str] = ()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "DatasetNames":
        """Return the datasets that `cfg` names."""
        labelled = cfg.DA.SELECTION.LABELLED
        return cls(
            source=cfg.DATASETS.TRAIN,
            targets=name_targets(cfg.DATASETS.TARGET),
            labelled={labelled: ""} if labelled else {},
            labelled_training=cfg.DA.LABELLED.SET,
            source_holdout=cfg.DA.SELECTION.SOURCE,
            test=cfg.DATASETS.TEST,
        )


@dataclass(frozen=True)
class DatasetCollection:
    """The datasets of a run as their files have them, before a model's config applies."""

    names: DatasetNames
    source: dict[str, Dataset]
    targets: dict[str, Dataset]
    """By the name of the target."""
    evaluation: dict[str, Dataset]
    """The evaluation split of every other labelled dataset."""

    def list_paths(self) -> list[str]:
        """Return the path or registered name of every dataset, and the directories they read."""
        paths = [*self.source, *self.names.targets.values(), *self.evaluation]
        return paths + [path for dataset in self._list_datasets() for path in dataset.directories]

    def iter_records(self) -> Iterator[Record]:
        """Yield the records of every dataset."""
        for dataset in self._list_datasets():
            yield from dataset.records

    def _list_datasets(self) -> list[Dataset]:
        return [*self.source.values(), *self.targets.values(), *self.evaluation.values()]


@dataclass(frozen=True)
class TargetDomain:
    """The unlabelled images of one target, or their tiles."""

    name: str
    path: str
    records: list[Record]


@dataclass(frozen=True)
class DomainData:
    """The records of a run, with the class ids and the preprocessing of its model.

    The records are shared between stages, so no one may modify them.
    """

    class_names: list[str] = field(default_factory=list)
    """Empty if neither the config nor a source names the classes."""
    source: list[Record] = field(default_factory=list)
    """All source images or tiles. The "domain" of the k-th dataset is -k."""
    training_source: list[Record] = field(default_factory=list)
    """The part of `source` that trains."""
    source_holdout: list[Record] = field(default_factory=list)
    """The labelled source images on which models are scored."""
    targets: list[TargetDomain] = field(default_factory=list)
    labelled: list[Record] = field(default_factory=list)
    """Labelled target images that score, not split into tiles. "domain" counts targets from 1."""
    labelled_training: list[Record] = field(default_factory=list)
    """Labelled target images that train, in the same form."""
    test_sets: dict[str, Dataset] = field(default_factory=dict)
    """The datasets of `DATASETS.TEST`."""


def name_targets(datasets: Sequence[str]) -> dict[str, str]:
    """Return `datasets` by unique short names, made of the last components of their paths."""
    paths = [os.path.normpath(dataset) for dataset in datasets]
    stems = [path if os.path.isdir(path) else os.path.splitext(path)[0] for path in paths]
    for num_components in (1, 2, 3):
        names = ["/".join(stem.split(os.sep)[-num_components:]) for stem in stems]
        if len(set(names)) == len(names):
            return dict(zip(names, datasets, strict=True))
    return {f"target{index}": dataset for index, dataset in enumerate(datasets, 1)}


def load_domain_data(cfg: CfgNode) -> DomainData:
    """Read and validate every dataset that `cfg` names, so that none fails during training."""
    return build_domain_data(read_datasets(DatasetNames.from_config(cfg)), cfg)


def read_datasets(names: DatasetNames) -> DatasetCollection:
    """Read and validate the datasets in `names`."""
    evaluation_names = [*names.labelled, names.labelled_training, names.source_holdout, *names.test]
    return DatasetCollection(
        names,
        source={name: read_labelled_dataset(name) for name in names.source},
        targets={name: read_unlabelled_dataset(path) for name, path in names.targets.items()},
        evaluation={
            name: read_labelled_dataset(name, for_evaluation=True)
            for name in dict.fromkeys(evaluation_names)
            if name
        },
    )


def build_domain_data(
    datasets: DatasetCollection, cfg: CfgNode, reserve_labelled: bool = True
) -> DomainData:
    """Apply the classes, the preprocessing and the source hold-out of `cfg` to `datasets`.

    Args:
        datasets: the result of `read_datasets`.
        cfg: the config of the model.
        reserve_labelled: remove the labelled target images from the source and the targets, so
            that they are new to the model that they score.
    """
    names = datasets.names
    source = _merge_source(datasets.source, cfg)
    evaluation = {
        name: build_evaluation_dataset(name, dataset, cfg, source.classes)
        for name, dataset in datasets.evaluation.items()
    }
    labelled = _merge_labelled(names.labelled, evaluation, datasets.targets)
    reserved = labelled if reserve_labelled else []

    is_reserved = match_fingerprints(source.records, compute_image_fingerprints(reserved))
    source_records = _exclude_images(source.records, is_reserved, ", ".join(names.source))
    source_records = _preprocess_source(source_records, cfg)
    targets = []
    for name, path in names.targets.items():
        # Only copies of the files: an unlabelled image leaks no label, and the frames of a fixed
        # camera can all resemble one another.
        records = datasets.targets[name].records
        records = _exclude_images(records, find_identical_files(records, reserved), path)
        records = split_into_tiles(attach_preprocessing(cfg, records))
        targets.append(TargetDomain(name, path, records))

    options = cfg.DA.SELECTION
    if names.source_holdout:
        training_source = source_records
        holdout_records = split_into_tiles(evaluation[names.source_holdout].records)
        _, source_holdout = split_holdout(holdout_records, options.IMAGES, max_fraction=0)
    else:
        max_fraction = options.HOLD_OUT if targets else 0
        training_source, source_holdout = split_holdout(
            source_records, options.IMAGES, max_fraction
        )

    labelled_training = []
    if names.labelled_training:
        records = evaluation[names.labelled_training].records
        labelled_training = [record | {"domain": SOURCE_DOMAIN + 1} for record in records]
    return DomainData(
        class_names=source.classes,
        source=source_records,
        training_source=training_source,
        source_holdout=source_holdout,
        targets=targets,
        labelled=labelled,
        labelled_training=labelled_training,
        test_sets={name: evaluation[name] for name in names.test},
    )


def remove_targets(data: DomainData) -> DomainData:
    """Return `data` for training on the whole source alone."""
    return replace(data, targets=[], training_source=data.source, labelled=[])


def _merge_source(datasets: Mapping[str, Dataset], cfg: CfgNode) -> Dataset:
    if not datasets:
        return Dataset([], list(cfg.DA.CLASSES))
    source = merge_labelled_datasets(datasets, cfg, cfg.DA.CLASSES)
    boxes = source.get_annotations()
    description = ", ".join(datasets)
    if not boxes:
        raise SetupError(f"{description} has no boxes. Name a labelled dataset.")
    if all(box.get("iscrowd") for box in boxes) and not cfg.DA.TRAIN_ON_CROWDS:
        raise SetupError(
            f"Every box of {description} is a crowd region (iscrowd), and those do not train. If "
            "each is one object, export it again or set DA.TRAIN_ON_CROWDS True."
        )
    return source


def _preprocess_source(records: list[Record], cfg: CfgNode) -> list[Record]:
    """Give each source dataset its own intensity range, and split large images into tiles."""
    tiles = []
    for _, dataset_records in groupby(records, lambda record: record["domain"]):
        tiles += split_into_tiles(attach_preprocessing(cfg, list(dataset_records)))
    if cfg.DA.POOL_DOMAINS:
        return [record | {"domain": SOURCE_DOMAIN} for record in tiles]
    return tiles


def _merge_labelled(
    target_names: Mapping[str, str], datasets: Mapping[str, Dataset], targets: Mapping[str, Dataset]
) -> list[Record]:
    """Concatenate the labelled target datasets, and give each record the index of its target.

    If several datasets have the same image, the last one counts, since it may be a correction.
    """
    target_records = [dataset.records for dataset in targets.values()]
    merged: list[Record] = []
    for dataset_name, target_name in target_names.items():
        records = datasets[dataset_name].records
        if target_name:
            indices = [list(targets).index(target_name)] * len(records)
        else:
            indices = assign_target(records, target_records)
        is_superseded = match_fingerprints(merged, compute_image_fingerprints(records))
        merged = [record for record, drop in zip(merged, is_superseded, strict=True) if not drop]
        for record, index in zip(records, indices, strict=True):
            merged.append(record | {"domain": index + 1})
    if target_names and all(box.get("iscrowd") for x in merged for box in x["annotations"]):
        raise SetupError(
            f"{', '.join(target_names)} has no boxes to score against. Name a labelled dataset."
        )
    return merged


def _exclude_images(records: list[Record], is_labelled: list[bool], name: str) -> list[Record]:
    """Return the `records` of the dataset `name` that are not marked in `is_labelled`."""
    remaining = [record for record, drop in zip(records, is_labelled, strict=True) if not drop]
    if records and not remaining:
        raise SetupError(
            f"Every image of {name} is also among the labelled target images (--labelled), which "
            "must be new to the model that they score. Add other images, or omit the labels."
        )
    return remaining
