import hashlib
import os
import shutil
import time

import numpy as np
import pytest
from PIL import Image

from da_det.data.images.file_memo import map_files_memoized
from da_det.data.images.hashing import (
    compute_image_fingerprint,
    compute_image_fingerprints,
    find_identical_files,
    hash_image_files,
    match_fingerprints,
)
from da_det.data.images.synthetic import write_shapes


def write_image(path, pixels, **options):
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image.save(path, **options)
    return {"file_name": str(path)}


def write_scenes(directory, count, size=64):
    write_shapes(directory, count, hazy=False, seed=0, size=size)
    return [{"file_name": str(path)} for path in sorted(directory.iterdir())]


def to_counts(record):
    return 7000 + 4 * np.asarray(Image.open(record["file_name"]).convert("L"), np.uint16)


def assert_all_distinct(records):
    fingerprints = compute_image_fingerprints(records)
    for index, record in enumerate(records):
        other_fingerprints = fingerprints[:index] + fingerprints[index + 1 :]
        assert match_fingerprints([record], other_fingerprints) == [False]
    assert all(match_fingerprints(records, fingerprints))


def test_copies_match_only_their_original(tmp_path):
    original, other = write_scenes(tmp_path / "scenes", 2, size=250)
    image = Image.open(original["file_name"])
    exif = Image.Exif()
    exif[274] = 6
    copies = [
        write_image(tmp_path / "renamed.bmp", image),
        write_image(tmp_path / "recompressed.jpg", image, quality=40),
        write_image(tmp_path / "smaller.jpg", image.resize((120, 120))),
        write_image(tmp_path / "stretched.jpg", image.resize((1001, 640))),
        write_image(tmp_path / "oriented.jpg", image.rotate(90), exif=exif),
        write_image(tmp_path / "16_bit.png", to_counts(original)) | {"window": (0, 7100)},
        write_image(tmp_path / "float.tif", to_counts(original).astype(np.float32) / 9),
        original | {"crop": (0, 0, 32, 32)},
    ]
    assert all(match_fingerprints(copies, [compute_image_fingerprint(original)]))
    assert not any(match_fingerprints(copies, [compute_image_fingerprint(other)]))


def test_different_scenes_do_not_match(tmp_path):
    assert_all_distinct(write_scenes(tmp_path / "scenes", 60))


def test_fixed_camera_frames_with_a_moved_object_do_not_match(tmp_path):
    (background,) = write_scenes(tmp_path / "scenes", 1, size=640)
    records = []
    for left in range(0, 600, 100):
        image = Image.open(background["file_name"])
        image.paste("white", (left, 310, left + 20, 330))
        records.append(write_image(tmp_path / f"{left}.jpg", image))
    assert_all_distinct(records)


def test_blank_and_unreadable_images_do_not_match(tmp_path):
    generator = np.random.default_rng(0)
    images = [np.full((64, 64), level, np.uint8) for level in (0, 128, 255)]
    images += [generator.integers(0, 3, (64, 64), np.uint8) for _ in range(5)]
    records = [write_image(tmp_path / f"{i}.png", image) for i, image in enumerate(images)]
    for name in ("a.npy", "b.npy"):
        (tmp_path / name).write_text(name)
        records.append({"file_name": str(tmp_path / name)})
    assert_all_distinct(records)


def test_shared_hot_spot_does_not_make_images_match(tmp_path):
    records = []
    for index, scene in enumerate(write_scenes(tmp_path / "scenes", 8)):
        counts = to_counts(scene)
        counts[:8, :8] = 60000
        records.append(write_image(tmp_path / f"{index}.png", counts))
    assert_all_distinct(records)


def test_pixel_digest_of_an_old_checkpoint_matches(tmp_path):
    records = write_scenes(tmp_path / "scenes", 2)
    digest = hashlib.sha256(Image.open(records[0]["file_name"]).tobytes()).hexdigest()
    assert match_fingerprints(records, [digest]) == [True, False]


def test_file_key_covers_all_bytes_and_ignores_the_path(tmp_path):
    pixels = np.zeros((100, 100, 3), np.uint8)
    record = write_image(tmp_path / "a.bmp", pixels)
    copy = {"file_name": shutil.copy(record["file_name"], str(tmp_path / "b.bmp"))}
    assert hash_image_files([copy]) == hash_image_files([record])
    assert find_identical_files([copy], [record]) == [True]
    pixels[0, 0] = 1
    write_image(tmp_path / "a.bmp", pixels)
    assert hash_image_files([copy]) != hash_image_files([record])
    assert find_identical_files([copy], [record]) == [False]


@pytest.mark.parametrize("is_cache_writable", [True, False])
def test_memo_is_reused_until_the_file_changes(tmp_path, monkeypatch, is_cache_writable):
    path = tmp_path / "a.txt"
    path.write_text("old")
    if not is_cache_writable:
        monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    time.sleep(0.02)  # One tick of the file system's clock.
    monkeypatch.setattr(time, "time_ns", lambda: 2**63)  # No file counts as recently changed.
    calls = []

    def read_text(_):
        calls.append(path.read_text())
        return calls[-1]

    for _ in range(2):
        assert map_files_memoized(read_text, [str(path)]) == {str(path): "old"}
    assert len(calls) == (1 if is_cache_writable else 2)
    status = path.stat()
    path.write_text("new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert map_files_memoized(read_text, [str(path)]) == {str(path): "new"}
