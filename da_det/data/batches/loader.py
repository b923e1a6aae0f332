"""The training loader: an infinite stream of source and target batches."""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from detectron2.data import DatasetFromList
from detectron2.data.samplers import RepeatFactorTrainingSampler, TrainingSampler
from detectron2.utils import comm
from torch.utils.data import DataLoader

from da_det.data.batches.mapper import DomainMapper, Mapper, probe_byte_range
from da_det.data.batches.workers import build_loader_options
from da_det.data.images.hashing import get_file_name
from da_det.errors import SetupError
from da_det.structures import BYTE_RANGE_KEY, SOURCE_DOMAIN, Batch, BoxTable, Record
from da_det.utils.seeding import derive_seed, use_seed

Attachment = BoxTable | Sequence[Any]
"""Data for the images of one target. The rows of a `BoxTable`, which must be ordered by image,
follow the mapper's augmentation and arrive as `Instances`. A sequence has one value per image,
which arrives unchanged."""

_MAX_FULLY_LISTED_IMAGES = 2000
_MAX_CONSECUTIVE_SKIPS = 100
_MAX_REPEAT_FACTOR = 4


def compute_repeat_factors(class_ids: Sequence[Sequence[int]]) -> torch.Tensor:
    """Return (N,) factors: sqrt(count of the most frequent class / count of an image's rarest).

    Args:
        class_ids: the class of each box, for each of N images.
    """
    counts = Counter(itertools.chain.from_iterable(class_ids))
    max_count = max(counts.values(), default=1)
    min_counts = [
        min((counts[class_id] for class_id in image_class_ids), default=max_count)
        for image_class_ids in class_ids
    ]
    return (max_count / torch.tensor(min_counts)).sqrt().clamp(max=_MAX_REPEAT_FACTOR)


class _SampleKey(NamedTuple):
    """Identifies one augmented image."""

    pool: int  # 0 for the source, k for the k-th target, and last the labelled target images
    record_index: int
    seed: int  # of the augmentation


class DomainLoader:
    """An infinite stream of batches, source images first. Several targets alternate.

    Each domain is shuffled separately, and each sample has its own augmentation seed. A batch thus
    depends only on the seed and the step, and its source images not on the targets or the workers.
    To resume, set `start_step` before the first batch.
    """

    def __init__(
        self,
        domains: Sequence[list[Record]],
        mapper: Mapper,
        batch_sizes: tuple[int, int],
        *,
        seed: int = 0,
        source_sampler: Iterable[int] | None = None,
        labelled: Sequence[Record] = (),
        labelled_fraction: float = 0.5,
        num_workers: int = 0,
        device: str = "cpu",
    ) -> None:
        """
        Args:
            domains: the source's records, then each target's.
            mapper: any Detectron2 mapper, for all domains.
            batch_sizes: the number of source and of target images in this process's batch.
            seed: the seed of the shuffles and the augmentation, equal in all processes.
            source_sampler: an infinite sampler of source indices. By default, a shuffle.
            labelled: labelled target records, whose "domain" is the index of their target, from 1.
            labelled_fraction: their fraction of a batch's target images, rounded up.
            num_workers: the number of worker processes.
            device: the model's device. For a GPU, batches are in pinned memory.
        """
        pools = [*domains, list(labelled)]
        self.dataset = _PooledDataset(pools, mapper)
        self.samplers: list[Iterable[int]] = [
            TrainingSampler(len(records), seed=derive_seed(seed, pool)) if records else ()
            for pool, records in enumerate(pools)
        ]
        if source_sampler is not None:
            self.samplers[SOURCE_DOMAIN] = source_sampler
        self.batch_sizes = batch_sizes
        self.num_labelled = math.ceil(labelled_fraction * batch_sizes[1]) if labelled else 0
        self.seed = seed
        self.start_step = 0
        self.targets = range(SOURCE_DOMAIN + 1, len(domains))
        self.source_classes = {
            box["category_id"]
            for record in domains[SOURCE_DOMAIN]
            for box in record.get("annotations", ())
            if not box.get("iscrowd")
        }
        self._loader_options = build_loader_options(num_workers, device)

    @cached_property
    def has_byte_range(self) -> bool:
        """Whether the mapper's pixel values are in [0, 255]. The first target is probed, once."""
        if not self.targets:
            return True  # only adaptation depends on the range
        return probe_byte_range(self.dataset.mapper, self.dataset.pools[self.targets[0]])

    def attach_to_targets(self, attachments: Mapping[str, Sequence[Attachment]]) -> None:
        """Add data to the unlabelled target records. Call it before the first batch.

        Args:
            attachments: by record key, one `Attachment` for each target.
        """
        for key, per_target in attachments.items():
            for pool, attachment in zip(self.targets, per_target, strict=True):
                self.dataset.attachments[pool][key] = attachment

    def restrict_targets(self, target_indices: Sequence[Sequence[int]]) -> None:
        """Train only on the records in `target_indices`, which has one list for each target."""
        for pool, indices in zip(self.targets, target_indices, strict=True):
            self.dataset.eligible_indices[pool] = indices
            self.samplers[pool] = TrainingSampler(len(indices), seed=derive_seed(self.seed, pool))

    def repeat_rare_classes(self, tables: Sequence[BoxTable]) -> None:
        """Oversample target images with rare classes. Call it after any `restrict_targets`.

        Args:
            tables: the pseudo-labels of each target.
        """
        for pool, table in zip(self.targets, tables, strict=True):
            class_ids = defaultdict(list)
            for index, class_id in zip(table.image.tolist(), table.label.tolist(), strict=True):
                class_ids[index].append(class_id)
            indices = self.dataset.eligible_indices[pool]
            factors = compute_repeat_factors([class_ids[index] for index in indices])
            seed = derive_seed(self.seed, pool)
            self.samplers[pool] = RepeatFactorTrainingSampler(factors, seed=seed)

    def sample(self, domain: int, num_images: int) -> Batch:
        """Return up to `num_images` augmented images of `domain`, the same in every run."""
        num_records = len(self.dataset.pools[domain])
        indices = random.Random(0).sample(range(num_records), min(num_images, num_records))
        return [self.dataset[_SampleKey(domain, index, seed)] for seed, index in enumerate(indices)]

    def list_labelled_files(self, max_iter: int | None = None) -> set[str]:
        """Return this process's part of the labelled image files that a run trains on.

        A dataset of up to 2,000 files is listed completely. Of a larger one, only the files that
        are sampled are listed, so that later work is proportional to the length of the run.

        Args:
            max_iter: the step at which the run ends. If None, every dataset is listed completely.
        """
        files = set()
        for pool in (SOURCE_DOMAIN, self.dataset.labelled_pool):
            records = self.dataset.pools[pool]
            files_by_dataset = defaultdict(set)
            for index in range(len(records)):
                record = records[index]
                files_by_dataset[record.get("domain")].add(get_file_name(record))
            # The sequence of a custom sampler may not be reproducible.
            sampler_types = (TrainingSampler, RepeatFactorTrainingSampler)
            can_replay = max_iter is not None and type(self.samplers[pool]) in sampler_types
            needs_replay = False
            for dataset_files in files_by_dataset.values():
                if can_replay and len(dataset_files) > _MAX_FULLY_LISTED_IMAGES:
                    needs_replay = True
                else:
                    files.update(sorted(dataset_files)[comm.get_rank() :: comm.get_world_size()])
            if needs_replay and max_iter is not None:
                per_step = self.batch_sizes[0] if pool == SOURCE_DOMAIN else self.num_labelled
                indices = itertools.islice(self.samplers[pool], per_step * max_iter)
                files.update(get_file_name(records[index]) for index in set(map(int, indices)))
        return files

    def __iter__(self) -> Iterator[Batch]:
        has_byte_range = self.has_byte_range
        loader = DataLoader(
            self.dataset,
            batch_sampler=itertools.islice(self._iter_sample_keys(), self.start_step, None),
            generator=torch.Generator(),  # otherwise it would advance the global generator
            **self._loader_options,
        )
        for batch in loader:
            yield [record | {BYTE_RANGE_KEY: has_byte_range} for record in batch]

    def _iter_sample_keys(self) -> Iterator[list[_SampleKey]]:
        streams = [enumerate(sampler) for sampler in self.samplers]
        target_pools = itertools.cycle(self.targets)
        num_source, num_target = self.batch_sizes
        while True:
            pools = [SOURCE_DOMAIN] * num_source
            pools += [self.dataset.labelled_pool] * self.num_labelled
            pools += itertools.islice(target_pools, num_target - self.num_labelled)
            keys = []
            for pool in pools:
                sample_count, sampled = next(streams[pool])
                index = self.dataset.eligible_indices[pool][int(sampled)]
                seed = derive_seed(self.seed, pool, comm.get_rank(), sample_count)
                keys.append(_SampleKey(pool, index, seed))
            yield keys


class _PooledDataset(torch.utils.data.Dataset[Record]):
    """Maps a `_SampleKey` to an augmented record."""

    def __init__(self, pools: Sequence[list[Record]], mapper: Mapper) -> None:
        # Serialised, so that reference counting in the workers does not copy the records.
        self.pools: list[Any] = [
            DatasetFromList(records, copy=False) if records else [] for records in pools
        ]
        # The records that may train. A pool's sampler yields indices into this sequence.
        self.eligible_indices: list[Sequence[int]] = [range(len(records)) for records in pools]
        self.labelled_pool = len(pools) - 1
        self.mapper = DomainMapper.from_mapper(mapper)
        self.attachments: list[dict[str, Attachment]] = [{} for _ in pools]

    def __getitem__(self, key: _SampleKey) -> Record:
        pool, index, seed = key
        with use_seed(seed):
            for _ in range(_MAX_CONSECUTIVE_SKIPS):
                mapped = self._map_record(pool, index)
                if mapped is not None:
                    return mapped
                index = random.choice(self.eligible_indices[pool])
        raise SetupError(
            f"{_MAX_CONSECUTIVE_SKIPS} images in a row were skipped. Either they cannot be read "
            "(see the log), or a custom mapper returns None for images without boxes, such as the "
            "target's. Make it keep those."
        )

    def _map_record(self, pool: int, index: int) -> Record | None:
        record = self.pools[pool][index]
        if pool == SOURCE_DOMAIN:
            return self.mapper(record)
        if pool == self.labelled_pool:
            # It is mapped as a source record, since the mapper removes a target's labels.
            mapped = self.mapper(record | {"domain": SOURCE_DOMAIN})
            domain = max(record.get("domain", SOURCE_DOMAIN), SOURCE_DOMAIN + 1)
            return None if mapped is None else mapped | {"domain": domain}

        tables = {}
        values = {}
        for key, attachment in self.attachments[pool].items():
            if isinstance(attachment, BoxTable):
                start, end = torch.searchsorted(attachment.image, torch.tensor([index, index + 1]))
                tables[key] = attachment[start:end]
            else:
                values[key] = attachment[index]
        record = record | {"domain": pool}
        mapped = self.mapper.map_with_boxes(record, tables) if tables else self.mapper(record)
        return None if mapped is None else mapped | values
