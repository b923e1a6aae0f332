"""Running a script in a process forked from a server that has imported PyTorch already."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["detectron2.engine", "scipy.optimize", "matplotlib.figure"])


def run_script(arguments, cwd):
    """Return what `subprocess.run` does for `python SCRIPT ...`, with text output captured."""
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, "stdout"), Path(directory, "stderr")]
        process = _CONTEXT.Process(
            target=_execute_script, args=(arguments, cwd, dict(os.environ), output_paths)
        )
        process.start()
        process.join()
        stdout, stderr = (path.read_text() for path in output_paths)
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)


def _execute_script(arguments, cwd, environment, output_paths):
    for file_descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), file_descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = arguments
    script_path = os.path.abspath(arguments[0])
    sys.path.insert(0, os.path.dirname(script_path))
    runpy.run_path(script_path, run_name="__main__")
