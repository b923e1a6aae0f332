"""A loader for one pass over a test set."""

from detectron2.data import DatasetFromList, MapDataset
from detectron2.data.samplers import InferenceSampler
from torch.utils.data import DataLoader

from da_det.data.batches.mapper import Mapper
from da_det.data.batches.workers import build_loader_options
from da_det.structures import Record

_TEST_BATCH_SIZE = 8


def build_test_loader(
    records: list[Record], mapper: Mapper, num_workers: int, device: str = "cpu"
) -> DataLoader:
    """Return a loader over this process's shard of a dataset.

    Args:
        records: the dataset.
        mapper: the test-time mapper.
        num_workers: the number of worker processes.
        device: the model's device. For a GPU, batches are in pinned memory.
    """
    is_tiled = bool(records and records[0].get("tile"))
    return DataLoader(
        MapDataset(DatasetFromList(records, copy=False), mapper),
        batch_size=1 if is_tiled else _TEST_BATCH_SIZE,
        sampler=InferenceSampler(len(records)),
        **build_loader_options(num_workers, device),
    )
