import errno
import logging
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from da_det.errors import SetupError
from da_det.utils.directory_lock import lock_directory
from da_det.utils.files import atomic_write, write_file
from da_det.utils.logs import buffer_log, log_to_file
from da_det.utils.output_guard import guard_output_directory, guard_output_file

NAMES = ["result.json", "images"]


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def write_results(output, kill=False, **options):
    with guard_output_directory(output, NAMES, **options) as directory:
        write_file(directory / "images" / "0.png", "image")
        write_file(directory / "result.json", "result")
        with atomic_write(directory / "images" / "1.png"):
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)


def run_in_child_process(function, *args, **kwargs):
    process = multiprocessing.get_context("fork").Process(target=function, args=args, kwargs=kwargs)
    process.start()
    process.join()
    return process.exitcode


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_results("~/out")
    assert list_files(tmp_path / "out") == ["images", "images/0.png", "images/1.png", "result.json"]


def test_output_inside_an_input_is_rejected(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "data")
    image_path = tmp_path / "data" / "0.png"
    records = [{"file_name": str(image_path)}]
    with pytest.raises(SetupError, match="is inside"):
        write_results(tmp_path / "link" / "out", inputs=[tmp_path / "data"])
    with pytest.raises(SetupError, match="is inside"):
        write_results(tmp_path / "data" / "out", inputs=[tmp_path / "data.yaml"], records=records)
    assert list_files(tmp_path / "data") == []
    write_results(tmp_path / "data" / "out", inputs=[image_path], records=records)


def test_existing_files_are_preserved(tmp_path):
    user_files = ["result.json", ".lock", ".result.json." + "0" * 32, f".da_det.{'0' * 32}.tmp"]
    for name in user_files:
        (tmp_path / name).write_text("user")
    with pytest.raises(SetupError, match=r"result\.json exists already"):
        write_results(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        user_files, "user"
    )


def test_finished_output_is_not_replaced(tmp_path):
    write_results(tmp_path)
    with pytest.raises(SetupError, match="exists already"):
        write_results(tmp_path)


def test_job_finishes_after_a_kill_and_leaves_no_temporary_file(tmp_path):
    assert run_in_child_process(write_results, tmp_path, kill=True) == -signal.SIGKILL
    write_results(tmp_path)
    assert list_files(tmp_path) == ["images", "images/0.png", "images/1.png", "result.json"]


@pytest.mark.parametrize("name", ["result.json", "images/notes.txt"])
def test_file_written_by_the_user_after_a_kill_is_preserved(tmp_path, name):
    run_in_child_process(write_results, tmp_path, kill=True)
    (tmp_path / name).write_text("edited by the user")
    with pytest.raises(SetupError, match="exists already"):
        write_results(tmp_path)
    assert (tmp_path / name).read_text() == "edited by the user"


def test_failed_job_names_the_file_and_removes_its_output(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space.*result\.json"),
        guard_output_directory(tmp_path / "new" / "out", NAMES) as directory,
    ):
        write_file(directory / "images" / "0.png", "image")
        with atomic_write(directory / "result.json"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert list_files(tmp_path) == []


def test_resumable_output_is_kept(tmp_path):
    run_in_child_process(write_results, tmp_path, kill=True, resume_marker="result.json")
    with guard_output_directory(tmp_path, NAMES, resume_marker="result.json"):
        pass
    assert list_files(tmp_path) == ["images", "images/0.png", "result.json"]


def test_second_job_fails_and_nested_lock_succeeds(tmp_path):
    with guard_output_directory(tmp_path, NAMES):
        with lock_directory(tmp_path):
            pass
        assert run_in_child_process(write_results, tmp_path) == 1
        with ThreadPoolExecutor() as pool, pytest.raises(SetupError, match="Another run"):
            pool.submit(write_results, tmp_path).result()
    assert list_files(tmp_path) == []


def test_single_files_in_one_directory_are_locked_separately(tmp_path):
    def write_model(name):
        with guard_output_file(tmp_path / name) as path:
            write_file(path, "model")

    with guard_output_file(tmp_path / "a.onnx"):
        assert run_in_child_process(write_model, "a.onnx") == 1
        assert run_in_child_process(write_model, "b.onnx") == 0
    assert list_files(tmp_path) == ["b.onnx"]


def test_warning_before_the_log_file_exists_reaches_it(tmp_path, capsys):
    logger = logging.getLogger("detectron2.da_det.test")
    with buffer_log():
        logger.warning("early")
        with log_to_file(tmp_path / "log.txt"):
            logger.info("late")
    lines = (tmp_path / "log.txt").read_text().splitlines()
    assert [line.split()[-1] for line in lines] == ["early", "late"]
    assert capsys.readouterr().err == "warning: early\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
def test_full_disk_gives_one_error_that_names_the_log_file(tmp_path, capsys):
    (tmp_path / "log.txt").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space.*log\.txt"), log_to_file(tmp_path / "log.txt"):
        logging.getLogger("detectron2.da_det.test").info("message")
    assert capsys.readouterr().err == ""
