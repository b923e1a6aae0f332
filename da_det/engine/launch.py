"""Starting the processes of a run, on GPUs or on a CPU."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils import comm

from da_det.engine.signals import handle_stop_signals
from da_det.errors import SetupError, TrainingInterrupted

MainFunction = Callable[[Namespace], object]

_TIMEOUT = timedelta(minutes=30)  # as in Detectron2; PyTorch's default for NCCL is 10 minutes
_GRACE_PERIOD_SECONDS = 10  # for the other processes to exit after one has failed
_PICKLING_ERROR_MESSAGE = (
    "A registered component or dataset cannot be sent to the other processes. Define it at the top "
    "level of a module that they can import, or use one device (--devices 1)."
)


@dataclass(frozen=True)
class _ProcessTopology:
    """The processes of one run, as seen from one of its machines."""

    device_type: str  # "cpu" or "cuda"
    num_local_processes: int
    url: str = "auto"  # the rendezvous address, or "" for independent processes
    num_machines: int = 1
    machine_rank: int = 0
    keeps_stdout: bool = False  # if False, `sys.stdout` of each process is redirected to stderr

    def __post_init__(self) -> None:
        if self.device_type == "cuda" and self.num_local_processes > torch.cuda.device_count():
            raise SetupError(
                f"{self.num_local_processes} processes need a GPU each, but there are "
                f"{torch.cuda.device_count()}."
            )
        if self.url == "auto" and self.num_machines > 1:
            raise SetupError(
                f"--dist-url auto is for one machine, but --num-machines is {self.num_machines}. "
                "Give the address of the machine of rank 0."
            )


def launch(main: MainFunction, args: Namespace) -> None:
    """Run a script's main function in each process. A `SetupError` exits with its message.

    Args:
        main: is called with `args`.
        args: the result of Detectron2's `default_argument_parser`. On a CPU, `--num-gpus` is the
            number of processes. Under `torchrun`, the environment gives the topology.
    """
    function = partial(_call_and_discard_result, main, args)
    world_size = args.num_gpus * args.num_machines
    try:
        if "LOCAL_WORLD_SIZE" in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
            if world_size > 1:
                raise SetupError(
                    "torchrun starts the processes. Remove --num-gpus and --num-machines."
                )
            args.dist_url = "env://"
            args.num_gpus = int(os.environ["LOCAL_WORLD_SIZE"])
            args.num_machines = int(os.environ["WORLD_SIZE"]) // args.num_gpus
            args.machine_rank, local_rank = divmod(int(os.environ["RANK"]), args.num_gpus)
            _run_in_process_group(function, _build_topology(args), local_rank, args.dist_url)
        elif world_size > 1:
            _spawn_processes([function] * args.num_gpus, _build_topology(args))
        else:
            function()
    except SetupError as error:
        sys.exit(f"error: {error}")


def spawn_process_group[Result](
    function: Callable[[], Result], num_processes: int, device: str
) -> Result:
    """Call a function in new local processes that form a `torch.distributed` group.

    A `SetupError` in any process terminates all of them and is raised here. SIGTERM and SIGINT are
    forwarded, so that a run can save, and then raise `TrainingInterrupted`.

    Args:
        function: it and its result are pickled. It may use what the calling script defines, and
            that script needs no `__main__` guard.
        num_processes: with 1, `function` is called in this process.
        device: as `MODEL.DEVICE`. With "cuda", each process gets one GPU.

    Returns:
        The result of rank 0.
    """
    if num_processes == 1:
        return function()
    return _spawn_pickled([function], _ProcessTopology(torch.device(device).type, num_processes))


def spawn_independent_processes(functions: Sequence[Callable[[], object]], device: str) -> None:
    """Call each of `functions` in a process on `device`, as `spawn_process_group` but ungrouped."""
    _spawn_pickled(functions, _ProcessTopology(torch.device(device).type, len(functions), url=""))


def choose_device_type(args: Namespace) -> str:
    """Return "cuda" or "cpu" for the processes of a script with the parsed arguments `args`."""
    if torch.cuda.device_count() and not _find_configured_device(args).startswith("cpu"):
        return "cuda"
    return "cpu"


def _find_configured_device(args: Namespace) -> str:
    """Return the device that the overrides or the YAML file name, or "" if neither does.

    The config is not built, since only the script knows its keys and reports its errors.
    """
    overrides = getattr(args, "opts", None) or ()
    tokens = [token for override in overrides for token in str(override).split("=")]
    for index in reversed(range(len(tokens) - 1)):
        if tokens[index] in ("MODEL.DEVICE", "train.device"):
            return tokens[index + 1].strip("'\"")
    with suppress(Exception):
        return str(CfgNode.load_yaml_with_base(args.config_file)["MODEL"]["DEVICE"])
    return ""


def _build_topology(args: Namespace) -> _ProcessTopology:
    return _ProcessTopology(
        choose_device_type(args),
        args.num_gpus,
        args.dist_url,
        args.num_machines,
        args.machine_rank,
        keeps_stdout=True,
    )


def _call_and_discard_result(main: MainFunction, args: Namespace) -> None:
    main(args)  # its result may not be picklable


def _spawn_pickled(functions: Sequence[Callable[[], Any]], topology: _ProcessTopology) -> Any:
    """Spawn processes by cloudpickle. If there is one function, every process calls it."""
    main_module = sys.modules["__main__"]
    with tempfile.TemporaryDirectory() as directory:
        # With a pipe instead of files, each process would wait for the previous one's imports.
        calls = []
        for index, function in enumerate(functions):
            try:
                content = cloudpickle.dumps(function)
            except (pickle.PickleError, AttributeError, RuntimeError, TypeError) as error:
                raise SetupError(f"{_PICKLING_ERROR_MESSAGE} ({error})") from error
            path = Path(directory, str(index))
            path.write_bytes(content)
            calls.append(partial(_call_pickled, path))
        torch.cuda.empty_cache()  # rank 0 uses the same GPU as this process
        sys.modules["__main__"] = ModuleType("__main__")  # otherwise each process would rerun it
        try:
            return _spawn_processes(calls * (topology.num_local_processes // len(calls)), topology)
        finally:
            sys.modules["__main__"] = main_module


def _call_pickled(path: Path) -> Any:
    try:
        function = pickle.loads(path.read_bytes())
    except (ImportError, AttributeError) as error:
        raise SetupError(f"{_PICKLING_ERROR_MESSAGE} ({error})") from error
    return function()


def _spawn_processes(functions: Sequence[Callable[[], Any]], topology: _ProcessTopology) -> Any:
    """Call each function in its own process, and return the result of the first."""
    url = f"tcp://127.0.0.1:{_find_free_port()}" if topology.url == "auto" else topology.url
    interruptions: list[BaseException] = []

    def forward_signal(signal_number: int) -> None:
        interruptions.append(TrainingInterrupted(128 + signal_number))
        for process in context.processes:
            process.terminate()

    with tempfile.TemporaryDirectory() as directory:
        arguments = functions, topology, url, directory
        context = torch.multiprocessing.spawn(
            _run_child, arguments, topology.num_local_processes, join=False
        )
        failures: list[BaseException] = []
        try:
            with handle_stop_signals(forward_signal):
                while not context.join(grace_period=_GRACE_PERIOD_SECONDS):
                    pass
        except torch.multiprocessing.ProcessExitedException as error:
            failures.append(_translate_exit(error))
        except torch.multiprocessing.ProcessRaisedException as error:
            failures.append(error)
        finally:
            for process in context.processes:  # some still run after a second SIGINT
                process.kill()

        # A SetupError takes priority, since the other processes then fail only as its consequence.
        error_paths = sorted(Path(directory).glob("*.error"))
        errors = [pickle.loads(path.read_bytes()) for path in error_paths]
        setup_errors = [error for error in errors if isinstance(error, SetupError)]
        causes = [*setup_errors, *interruptions, *failures, *errors]
        if causes:
            raise causes[0]
        result_path = Path(directory, "0.result")
        if not result_path.exists():
            raise SystemExit(0)
        return pickle.loads(result_path.read_bytes())


def _translate_exit(error: torch.multiprocessing.ProcessExitedException) -> BaseException:
    if error.exit_code > 128:
        return TrainingInterrupted(error.exit_code)
    if error.exit_code < 0:  # killed by a signal, such as that of the out-of-memory killer
        return SetupError(str(error))
    return SystemExit(error.exit_code)


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_child(
    local_rank: int,
    functions: Sequence[Callable[[], Any]],
    topology: _ProcessTopology,
    url: str,
    directory: str,
) -> None:
    """Call this process's function, and write its result or error to `directory`."""
    parent = multiprocessing.parent_process()
    if parent is not None and not parent.is_alive():
        return  # it died during the imports; from here on, PyTorch sends SIGINT if it dies
    if not topology.keeps_stdout:
        # Gloo prints each connection, which would corrupt the output of --json.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.stdout = sys.stderr
    try:
        result = _run_in_process_group(functions[local_rank], topology, local_rank, url)
    except (SetupError, TrainingInterrupted) as error:
        Path(directory, f"{local_rank}.error").write_bytes(pickle.dumps(error))
        # A non-zero status terminates the other processes, which need time to save after a signal.
        sys.exit(1 if isinstance(error, SetupError) else 0)
    if local_rank == 0:
        Path(directory, "0.result").write_bytes(pickle.dumps(result))


def _run_in_process_group(
    function: Callable[[], Any], topology: _ProcessTopology, local_rank: int, url: str
) -> Any:
    num_local_processes = topology.num_local_processes
    if topology.device_type == "cuda":
        torch.cuda.set_device(local_rank)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // num_local_processes, 1))
    if not url:
        return function()
    dist.init_process_group(
        "nccl" if topology.device_type == "cuda" else "gloo",
        url,
        timeout=_TIMEOUT,
        rank=topology.machine_rank * num_local_processes + local_rank,
        world_size=topology.num_machines * num_local_processes,
    )
    # `comm.get_local_rank` needs this group, and Detectron2 0.6 has no function to set it.
    comm._LOCAL_PROCESS_GROUP = dist.new_subgroups(num_local_processes, timeout=_TIMEOUT)[0]
    comm.synchronize()
    result = function()
    comm.synchronize()
    dist.destroy_process_group()
    return result
