"""The devices of a command, and running a function in one process per device."""

import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.utils import comm

from da_det.config import flatten_config
from da_det.detectors import DETECTORS
from da_det.engine.launch import spawn_independent_processes, spawn_process_group
from da_det.errors import SetupError
from da_det.methods import METHODS
from da_det.models.plugins import REGISTRIES, import_module
from da_det.selection.validators import VALIDATORS
from da_det.utils.logs import log_to_file
from da_det.utils.paths import PathLike


def count_devices(device: str, requested: int | None, max_shards: int = 0) -> int:
    """Return the number of processes to train in.

    Args:
        device: as `MODEL.DEVICE`.
        requested: as `--devices`. None means all usable GPUs, or one process on a CPU.
        max_shards: if the batch size is fixed, the most equal shards that a batch splits into.
            The result divides it.
    """
    num_gpus = torch.cuda.device_count() if device == "cuda" else 1  # "cuda:1" names one GPU
    if requested is None:
        can_spawn = not multiprocessing.current_process().daemon
        max_count = max(num_gpus, 1) if can_spawn else 1
        return max(count for count in range(1, max_count + 1) if max_shards % count == 0)
    if requested < 1:
        raise SetupError(f"--devices must be at least 1; got {requested}.")
    if device != "cpu" and requested > max(num_gpus, 1):
        raise SetupError(f"--devices is {requested}, but MODEL.DEVICE {device} offers {num_gpus}.")
    if max_shards % requested:
        divisors = [str(count) for count in range(1, max_shards + 1) if max_shards % count == 0]
        raise SetupError(
            f"{requested} devices cannot share this run's SOLVER.IMS_PER_BATCH equally. "
            f"Set --devices to one of {', '.join(divisors)}."
        )
    return requested


@dataclass(frozen=True)
class Devices:
    """Runs functions in new processes. A function is pickled, so bind its `DomainData` to it."""

    count: int = 1
    is_process_group: bool = (
        True  # whether they form a process group. In a sweep, each runs one trial.
    )
    imports: Sequence[PathLike] = ()  # the plug-in modules that each process imports
    log: Path = Path(os.devnull)  # the log file of a process group

    @property
    def per_step(self) -> int:
        """The number of devices that share one training step."""
        return self.count if self.is_process_group else 1

    def run[Result](self, cfg: CfgNode, function: Callable[[], Result]) -> Result:
        """Call a function on each device of the process group, and return the result of rank 0.

        Args:
            cfg: names the device type and the registered components.
            function: the function to call. With one device, it runs in this process.
        """
        if self.per_step == 1:
            return function()
        function = self._bind_environment(cfg, function, self.log)
        return spawn_process_group(function, self.count, cfg.MODEL.DEVICE)

    def run_independently(self, jobs: Sequence[tuple[CfgNode, Callable[[], object]]]) -> None:
        """Call the function of each of `jobs` on one device, logging to its `OUTPUT_DIR`."""
        functions = [
            self._bind_environment(cfg, function, Path(cfg.OUTPUT_DIR, "log.txt"))
            for cfg, function in jobs
        ]
        spawn_independent_processes(functions, jobs[0][0].MODEL.DEVICE)

    def _bind_environment[Result](
        self, cfg: CfgNode, function: Callable[[], Result], log_path: Path
    ) -> Callable[[], Result]:
        """Bind the components and metadata that `cfg` names, which a script may have registered."""
        config_values = repr(list(flatten_config(cfg).values()))
        components = [
            {name: component for name, component in registry.items() if repr(name) in config_values}
            for registry in _get_registries()
        ]
        metadata = [MetadataCatalog.get(name).as_dict() for name in cfg.DATASETS.TRAIN]
        return partial(_call_in_environment, function, self.imports, components, metadata, log_path)


def _get_registries() -> list[dict[str, Any]]:
    detectron2_registries = [registry._obj_map for registry in REGISTRIES.values()]
    return [METHODS, VALIDATORS, DETECTORS, *detectron2_registries]


def _call_in_environment[Result](
    function: Callable[[], Result],
    imports: Sequence[PathLike],
    components: list[dict[str, Any]],
    metadata: list[dict[str, Any]],
    log_path: Path,
) -> Result:
    warnings.filterwarnings("ignore", "torch.meshgrid|TypedStorage")  # caused by Detectron2
    if not comm.is_main_process():  # its log would duplicate that of rank 0
        logging.disable(logging.WARNING)
    for name in imports:
        import_module(str(name))
    for registry, entries in zip(_get_registries(), components, strict=True):
        registry.update(entries)
    for attributes in metadata:
        vars(MetadataCatalog.get(attributes["name"])).update(attributes)
    try:
        with log_to_file(log_path):
            return function()
    except OSError as error:  # such as a full disk, which needs no traceback
        raise SetupError(str(error)) from error
