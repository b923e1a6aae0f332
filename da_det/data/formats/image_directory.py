"""A directory of unlabelled images and videos."""

from da_det.data.images import count_pages
from da_det.data.reading.file_index import TIFF_SUFFIXES, VIDEO_SUFFIXES, DatasetPath
from da_det.data.reading.format_registry import register_format
from da_det.data.reading.records import Dataset


@register_format("image folder", order=0)
def read_image_directory(dataset_path: DatasetPath, load_annotations: bool) -> Dataset | None:
    """List every image and video at any depth, in sorted order. Label files are not opened."""
    if load_annotations:
        return None
    videos = dataset_path.find_files(*VIDEO_SUFFIXES)
    if not dataset_path.images and not videos:
        return None
    stacks = {path for path in dataset_path.find_files(*TIFF_SUFFIXES) if count_pages(path) > 1}
    records = [{"file_name": image} for image in dataset_path.images if image not in stacks]
    return Dataset(records, classes=[], clips=sorted([*stacks, *videos]))
