"""Where a command may write: never into its inputs, over a user's file, or beside another job."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from da_det.errors import SetupError
from da_det.utils.directory_lock import DirectoryLock, lock_directory
from da_det.utils.paths import PathLike


@contextmanager
def guard_output_directory(
    output: PathLike,
    names: Iterable[str],
    *,
    inputs: Iterable[PathLike] = (),
    records: Iterable[Mapping[str, Any]] = (),
    resume_marker: str | None = None,
) -> Iterator[Path]:
    """Check and lock a command's output directory, and yield its absolute path.

    A file counts as the command's own only if it was written by `atomic_write` (or `write_file`
    or `write_json`) inside this block, and has not changed since. If the block raises an
    exception, such files are removed. If the process is killed, the next call removes them.

    Args:
        output: the directory. A leading `~` is expanded.
        names: the files and subdirectories that the command writes directly inside `output`.
        inputs: the paths and dataset names that the command reads. `output` must not be inside a
            directory among them.
        records: the image records that were read from `inputs`. `output` must not be inside the
            directory of a "file_name", unless that file is itself one of `inputs`.
        resume_marker: for a resumable command, the name of the file that it writes first. If that
            file exists, all `names` belong to the job that wrote it, and none is removed. The
            caller must check that the file describes the same job.

    Raises:
        SetupError: if `output` is inside an input, another job is using it, or one of `names`
            exists and is not the unfinished output of an earlier job.
    """
    directory = Path(output).expanduser().resolve()
    check_output_outside_inputs(directory, inputs, records)
    marker_path = directory / resume_marker if resume_marker else None
    with lock_directory(directory) as lock, _reserve_paths(lock, list(names), marker_path):
        yield directory


@contextmanager
def guard_output_file(output: PathLike) -> Iterator[Path]:
    """Like `guard_output_directory`, for the single file `output`. Yield its absolute path."""
    path = Path(output).expanduser()
    with lock_directory(path.parent, scope=path.name) as lock, _reserve_paths(lock, [path.name]):
        yield lock.directory / path.name


def check_output_outside_inputs(
    output: PathLike, inputs: Iterable[PathLike], records: Iterable[Mapping[str, Any]] = ()
) -> None:
    """Raise `SetupError` if `output` is inside a directory that an input reads from.

    Otherwise, later commands would load the output files as images and annotations. The arguments
    are those of `guard_output_directory`.
    """
    input_paths = {os.path.abspath(os.path.expanduser(path)) for path in inputs}
    image_paths = {os.path.abspath(r["file_name"]) for r in records if "file_name" in r}
    image_directories = {os.path.dirname(path) for path in image_paths - input_paths}
    output_directory = Path(output).expanduser().resolve()
    for path in sorted(input_paths | image_directories):
        if os.path.isdir(path) and output_directory.is_relative_to(os.path.realpath(path)):
            raise SetupError(
                f"The output directory {output} is inside {path}, from which an input is read, so "
                "its files would become part of that dataset. Choose a directory outside it."
            )


@contextmanager
def _reserve_paths(
    lock: DirectoryLock, names: list[str], marker_path: Path | None = None
) -> Iterator[None]:
    """Ensure that `names` are unused on entry, and remove them if the block fails."""
    paths = [lock.directory / name for name in names]
    if not (marker_path and marker_path.is_file()):
        _remove_unfinished_output(lock, paths)
        for path in paths:
            if os.path.lexists(path):
                raise SetupError(f"{path} exists already. Remove it, or choose another --output.")
    try:
        yield
    except BaseException:
        if not (marker_path and marker_path.is_file()):
            _remove_unfinished_output(lock, paths)
        raise


def _remove_unfinished_output(lock: DirectoryLock, paths: list[Path]) -> None:
    """Remove the unmodified files of the manifest under `paths`, and their empty directories."""
    for path, signature in lock.read_manifest():
        if not any(path.resolve().is_relative_to(parent) for parent in paths):
            continue
        with suppress(FileNotFoundError):
            status = path.lstat()
            if (status.st_size, status.st_mtime_ns) == signature:
                path.unlink()
    for path in paths:
        if path.is_symlink():
            continue
        for directory, _, _ in path.walk(top_down=False):
            with suppress(OSError):
                directory.rmdir()
