import stat
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

from da_det import SetupError, check
from da_det.data.datasets import read_unlabelled_dataset
from da_det.data.images import read_high_bit_depth_values
from da_det.data.images.frame_cache import FrameCache
from da_det.data.images.video import extract_frames, iter_frames, verify_video
from da_det.data.images.video_decoding import decode_video

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")

OPEN_GOP = {"x265-params": "keyint=10:min-keyint=10:scenecut=0:b-adapt=0:pools=1:log-level=none"}


def make_frames(count):
    """Frame n has a white bar that starts at column n."""
    frames = np.zeros((count, 32, 128, 3), np.uint8)
    for index in range(count):
        frames[index, :, index : index + 8] = 255
    return frames


def get_bar_column(image):
    return int((np.asarray(image.convert("L"))[16] > 128).argmax())


def write_video(
    path, frames, codec="libx264", pixel_format="yuv420p", options=None, configure=None, streams=1
):
    input_format = "gray16le"
    if frames.ndim == 4:
        input_format = "rgb24" if frames.dtype == np.uint8 else "rgb48le"
    with av.open(str(path), "w") as container:
        for _ in range(streams):
            stream = container.add_stream(codec, 25, options)
            stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
            stream.codec_context.pix_fmt = pixel_format
            if configure:
                configure(stream)
        for stream in container.streams:
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, input_format)))
            container.mux(stream.encode())
    return str(path)


def read_bar_columns(path, *arguments):
    """Return the bar's column by frame index, and the warnings."""
    warnings = []
    frames = iter_frames(path, *arguments, on_warning=warnings.append)
    return {index: get_bar_column(image) for index, image in frames}, warnings


def list_packets(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def zero_bytes(path, start, length):
    with open(path, "r+b") as stream:
        stream.seek(start)
        stream.write(bytes(length))


@pytest.mark.parametrize(
    "suffix", ["mp4", "MKV", "avi", "flv", "ts", "m2ts", "3gp", "asf", "mpg", "mxf"]
)
def test_frames_are_sampled_evenly_without_warnings(tmp_path, suffix):
    codec = "mpeg2video" if suffix in ("mpg", "mxf") else "libx264"
    path = write_video(tmp_path / f"a.{suffix}", make_frames(100), codec)
    assert read_bar_columns(path, 10) == ({index: index for index in range(0, 100, 10)}, [])
    assert read_bar_columns(path, None, 40) == ({0: 0, 40: 40, 80: 80}, [])


def test_long_video_is_sampled_near_its_keyframes(tmp_path):
    options = {"g": "25", "bf": "0", "sc_threshold": "0"}
    path = write_video(tmp_path / "a.mp4", make_frames(100), options=options)
    frames = decode_video(path, 8, 1, pytest.fail, max_decoded_pixels=24 * 32 * 128)
    expected = [(index, index) for index in (0, 3, 25, 28, 50, 53, 75, 78)]
    assert [(index, get_bar_column(image)) for index, image in frames] == expected


@pytest.mark.parametrize("max_frames", [7, 20, 50])
def test_open_gop_video_gives_all_samples_under_their_own_indices(tmp_path, max_frames):
    path = write_video(tmp_path / "a.mp4", make_frames(100), "libx265", options=OPEN_GOP)
    frames = dict(decode_video(path, max_frames, 1, pytest.fail, max_decoded_pixels=60 * 32 * 128))
    assert len(frames) == max_frames
    assert list(map(get_bar_column, frames.values())) == list(frames)


def test_damaged_packet_loses_only_its_own_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_frames(12), options={"g": "1"})
    zero_bytes(path, *list_packets(path)[5])
    expected = {index: index for index in range(12) if index != 5}
    assert read_bar_columns(path) == (expected, ["1 of 12 frames cannot be decoded"])
    (issue,) = verify_video(path)
    assert not issue.fatal
    assert "1 of 12 frames" in issue.cause
    assert extract_frames(path, 100)


@pytest.mark.parametrize("suffix", ["mkv", "avi", "flv"])
def test_truncated_video_reports_its_missing_frames(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", make_frames(40), options={"g": "1"})
    with open(path, "r+b") as stream:
        stream.truncate(list_packets(path)[20][0])
    expected = {index: index for index in range(20)}
    assert read_bar_columns(path) == (expected, ["20 of 40 frames cannot be decoded"])


def test_frames_that_the_demuxer_skips_are_reported(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (40, 32, 128, 3), np.uint8)
    path = write_video(tmp_path / "a.mkv", frames, options={"g": "5", "bf": "0"})
    zero_bytes(path, list_packets(path)[12][0] - 10, 100)
    columns, warnings = read_bar_columns(path)
    assert 30 <= len(columns) < 40
    assert warnings == [f"{40 - len(columns)} of 40 frames cannot be decoded"]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    frames = make_frames(1)
    frames[:, 16:] = 0
    path = write_video(
        tmp_path / "a.mov",
        frames,
        configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored),
    )
    expected = np.rot90(frames[0], degrees // 90)
    if is_mirrored:
        expected = expected[:, ::-1]
    ((_, image),) = iter_frames(path)
    assert np.abs(np.asarray(image, int) - expected).mean() < 2


def test_non_square_pixels_are_resampled(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_video(tmp_path / "a.mp4", make_frames(11), configure=set_aspect_ratio)
    image = dict(iter_frames(path))[10]
    assert image.size == (256, 32)
    assert get_bar_column(image) == 20


def test_second_stream_is_reported_as_unused(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_frames(2), streams=2)
    assert read_bar_columns(path) == ({0: 0, 1: 1}, ["1 other video stream is not used"])


def test_16_bit_grayscale_video_keeps_its_values(tmp_path):
    counts = 7000 + 4 * make_frames(2)[..., 0].astype(np.uint16)
    path = write_video(tmp_path / "a.mkv", counts, "ffv1", "gray16le")
    assert np.array_equal([pixels for _, pixels in iter_frames(path)], counts)


def test_10_bit_colour_video_keeps_its_levels_in_the_cache(tmp_path):
    ramp = (20000 + 80 * np.arange(40)).astype(np.uint16).repeat(2)
    frames = np.broadcast_to(ramp[:, None], (1, 32, 80, 3)).copy()
    path = write_video(tmp_path / "a.mkv", frames, "ffv1", "yuv420p10le")
    (frame_path,) = extract_frames(path, 1)
    actual = read_high_bit_depth_values(frame_path)
    assert len(np.unique(actual[..., 1])) >= 38
    assert np.abs(actual.astype(int) - frames[0]).max() < 256


def test_target_contains_images_frames_and_pages_without_near_duplicates(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    Image.new("RGB", (8, 8)).save(site / "still.png")
    write_video(site / "clip.mp4", make_frames(40)[::10].repeat(5, 0))
    stack = 7000 + 4 * make_frames(3)[..., 0].astype(np.uint16)
    tifffile.imwrite(site / "stack.tif", stack, photometric="minisblack")
    (site / "broken.mp4").write_text("no video")
    paths = [Path(record["file_name"]) for record in read_unlabelled_dataset(str(site)).records]
    assert [path.stem for path in paths] == [
        "still",
        *(f"clip_{index:07d}" for index in (0, 5, 10, 15)),
        *(f"stack_{index:07d}" for index in range(3)),
    ]
    assert np.array_equal(tifffile.imread(paths[-1]), stack[-1])
    report = check(site)
    assert report.clips == 3
    assert report.usable
    assert list(report.problems) == [str(site / "broken.mp4")]


def test_playlist_with_a_video_suffix_opens_no_other_file(tmp_path):
    write_video(tmp_path / "other.mp4", make_frames(2))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(SetupError, match=r"list\.mp4"):
        extract_frames(str(tmp_path / "list.mp4"), 10)


def test_replaced_file_of_the_same_size_is_extracted_again(tmp_path):
    path = str(tmp_path / "a.tif")
    stack = make_frames(50)[::10]
    for level in (0, 77):
        stack[0, 0, -1] = level
        tifffile.imwrite(path, stack, photometric="rgb")
        assert np.array_equal(Image.open(extract_frames(path, 5)[0]), stack[0])


def test_cached_frames_are_private(tmp_path):
    (frame_path,) = extract_frames(write_video(tmp_path / "a.mp4", make_frames(1)), 1)
    cache_directory = Path(frame_path).parents[1]
    for path in (cache_directory, *cache_directory.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_eviction_spares_the_entries_of_a_running_process(tmp_path):
    script = (
        "import sys, pathlib; from da_det.data.images.frame_cache import FrameCache;"
        "entry = FrameCache(pathlib.Path(sys.argv[1])).acquire_entry('other');"
        "(entry / 'frame').write_bytes(bytes(100)); print(flush=True); sys.stdin.read()"
    )
    directory = tmp_path / "frames"
    cache = FrameCache(directory, max_bytes=150)

    def add_entry(key):
        entry = cache.acquire_entry(key)
        (entry / "frame").write_bytes(bytes(100))
        cache.commit_entry(entry)
        return {path.parent.name for path in directory.glob("*/frame")}

    command = [sys.executable, "-c", script, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert add_entry("first") == {"other", "first"}
    assert add_entry("second") == {"first", "second"}
