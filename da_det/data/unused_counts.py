"""Counting the files, TIFF pages and shapes of a dataset that are not used."""

from da_det.data.images import count_pages
from da_det.data.reading.file_index import TIFF_SUFFIXES
from da_det.data.reading.records import Dataset
from da_det.data.reading.unused import count_unused_files


def count_unused(dataset: Dataset) -> dict[str, int]:
    """Return the number of unused files, TIFF pages and shapes in `dataset`, by type."""
    counts = count_unused_files(dataset)
    images = {str(record.get("file_name")) for record in dataset.records}
    tiff_files = [image for image in images if image.lower().endswith(TIFF_SUFFIXES)]
    counts["later pages of TIFF files"] = sum(count_pages(path) - 1 for path in tiff_files)
    counts.update(dataset.left_out)
    return {item_type: count for item_type, count in counts.items() if count}
