"""The identity of images and files, independent of their paths.

A fingerprint identifies what an image shows, and survives conversion, recompression and resizing.
A digest identifies the exact bytes of a file, and is the basis of cache and resume keys.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from glob import escape, glob

from da_det.data.images.file_memo import map_files_memoized
from da_det.data.images.image_errors import ImageError
from da_det.data.images.loading import open_record
from da_det.data.images.perceptual_hash import (
    HASH_PREFIX,
    compute_perceptual_hash,
    match_perceptual_hashes,
)
from da_det.data.reading.records import Record

_PIXEL_DIGEST_PATTERN = re.compile("[0-9a-f]{64}")
_FILE_DIGEST_PREFIX = "file:"


def get_file_name(record: Record) -> str:
    """Return the "file_name" of `record`, or "" if it has none."""
    return str(record.get("file_name", ""))


def compute_image_fingerprint(record: Record) -> str:
    """Return the fingerprint of the whole image of `record`, for `match_fingerprints`.

    The record's "window" and "crop" are ignored, so a tile has the fingerprint of its image.
    """
    return _compute_file_fingerprint(get_file_name(record))


def compute_image_fingerprints(records: Iterable[Record]) -> list[str]:
    """Return `compute_image_fingerprint` of each of `records`, in parallel and memoised on disk."""
    paths = [get_file_name(record) for record in records]
    fingerprints = map_files_memoized(_compute_file_fingerprint, paths)
    return [fingerprints[path] for path in paths]


def match_fingerprints(records: Iterable[Record], fingerprints: Iterable[str]) -> list[bool]:
    """Return whether each record shows one of the images that `fingerprints` identify.

    Args:
        records: the images to look up.
        fingerprints: results of `compute_image_fingerprint`, or of `hash_pixels`, which the
            checkpoints of version 0.4.0 store. Compare fingerprints only through this function:
            those of two copies of an image are similar, not equal.
    """
    records = list(records)
    references = set(fingerprints)
    if not references:
        return [False] * len(records)
    queries = compute_image_fingerprints(records)
    query_hashes = sorted({value for value in queries if value.startswith(HASH_PREFIX)})
    reference_hashes = sorted(value for value in references if value.startswith(HASH_PREFIX))
    hash_matches = match_perceptual_hashes(query_hashes, reference_hashes)
    is_similar = dict(zip(query_hashes, hash_matches, strict=True))
    has_pixel_digests = any(map(_PIXEL_DIGEST_PATTERN.fullmatch, references))
    matches = []
    for record, query in zip(records, queries, strict=True):
        is_match = query in references or is_similar.get(query, False)
        if has_pixel_digests and not is_match:
            is_match = hash_pixels(record) in references
        matches.append(is_match)
    return matches


def _compute_file_fingerprint(path: str) -> str:
    try:
        return compute_perceptual_hash(path)
    except ImageError:  # A custom mapper may be able to read it.
        return _FILE_DIGEST_PREFIX + (_digest_file(path) if _is_readable_file(path) else path)


def hash_pixels(record: Record) -> str:
    """Return the SHA-256 digest of the 8-bit RGB pixels of the whole image of `record`."""
    exact_range = tuple(record.get("window") or ())
    try:
        image = open_record({"file_name": record.get("file_name"), "window": exact_range})
    except ImageError:  # A custom mapper may be able to read it.
        return hash_file(get_file_name(record))
    return hashlib.sha256(image.tobytes()).hexdigest()


def hash_file(path: str) -> str:
    """Return the SHA-256 digest of the file at `path`.

    For a model directory, return the digests of its safetensors files. Return any other `path`,
    such as a URL, unchanged.
    """
    if os.path.isfile(path):
        return map_files_memoized(_digest_file, [path])[path]
    if not path:
        return path
    weight_paths = sorted(glob(os.path.join(escape(path), "*.safetensors")))
    return " ".join(map(hash_file, weight_paths)) or path


def hash_files(paths: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 digest of each readable file among `paths`, by its path."""
    return map_files_memoized(_digest_file, filter(_is_readable_file, paths))


def hash_image_files(records: Iterable[Record]) -> str:
    """Return one digest of the complete contents of the files of `records`, in their order.

    It does not depend on the files' paths. Missing and unreadable files contribute nothing.
    """
    paths = dict.fromkeys(map(get_file_name, records))
    digests = hash_files(paths)
    listing = " ".join(digests[path] for path in paths if path in digests)
    return hashlib.sha256(listing.encode()).hexdigest()


def find_identical_files(records: Sequence[Record], others: Iterable[Record]) -> list[bool]:
    """Return whether the file of each of `records` has the same bytes as a file of `others`."""
    other_sizes = _get_file_sizes(others)
    sizes = _get_file_sizes(records) if other_sizes else {}
    common_sizes = set(sizes.values()) & set(other_sizes.values())
    paths = [path for path, size in (sizes | other_sizes).items() if size in common_sizes]
    digests = map_files_memoized(_digest_file, paths)
    other_digests = {digests[path] for path in other_sizes if path in digests}
    return [digests.get(get_file_name(record)) in other_digests for record in records]


def _digest_file(path: str) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _is_readable_file(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _get_file_sizes(records: Iterable[Record]) -> dict[str, int]:
    paths = filter(_is_readable_file, set(map(get_file_name, records)))
    return {path: os.path.getsize(path) for path in paths}
