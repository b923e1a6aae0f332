"""Install a conda environment file with the CPU or CUDA build of Detectron2. `make` runs this."""

import argparse
import asyncio
import os
import sys
from pathlib import Path

import rattler
import yaml
from rattler.exceptions import SolverError

# The CUDA version that DEVICE=cuda assumes without a driver, as on a cluster's login node.
DEFAULT_CUDA_VERSION = "12.9"


def detect_cuda_version() -> str | None:
    """Return the NVIDIA driver's CUDA version, or None. CONDA_OVERRIDE_CUDA overrides it."""
    for package in rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env()):
        generic_package = package.into_generic()
        if generic_package.name.normalized == "__cuda":
            return str(generic_package.version)
    return None


async def solve_environment(
    environment_file: Path, device: str, cuda_version: str
) -> list[rattler.RepoDataRecord]:
    """Return the packages that satisfy `environment_file`.

    Args:
        environment_file: a YAML file with `channels` and `dependencies`.
        device: "cpu" or "cuda", the prefix of Detectron2's and PyTorch's build strings.
        cuda_version: the newest CUDA version that the packages may require.
    """
    environment = yaml.safe_load(environment_file.read_bytes())
    overrides = rattler.VirtualPackageOverrides.from_env()
    overrides.cuda = rattler.Override.string(cuda_version)
    return await rattler.solve(
        environment["channels"],
        [*environment["dependencies"], f"detectron2 * {device}*", f"pytorch * {device}*"],
        virtual_packages=rattler.VirtualPackage.detect(overrides),
    )


def describe_solver_failure(device: str, cuda_version: str) -> str:
    """Return the error message for an environment that has no solution for `device`."""
    remedy = (
        "install PyTorch and Detectron2 by their own instructions, then run `pip install .` there."
    )
    if device == "cpu":
        return f"error: no CPU build of Detectron2 fits this machine. Instead, {remedy}"
    return (
        f"error: no CUDA build of Detectron2 fits this machine and CUDA {cuda_version}. "
        f"Run `make env DEVICE=cpu` for the CPU build. "
        f"To use the GPU, update its driver, or {remedy}"
    )


async def install_environment(arguments: argparse.Namespace) -> int:
    """Select the device, solve and install the environment, and return the exit status."""
    driver_cuda_version = detect_cuda_version()
    if arguments.device != "auto":
        device = arguments.device
        reason = f"DEVICE={device}"
    elif driver_cuda_version:
        device = "cuda"
        reason = f"the NVIDIA driver supports CUDA {driver_cuda_version}; DEVICE=cpu overrides"
    else:
        device = "cpu"
        reason = "no NVIDIA driver was found; DEVICE=cuda overrides"
    print(f"Selected the {device.upper()} build ({reason}).", flush=True)

    cuda_version = driver_cuda_version or DEFAULT_CUDA_VERSION
    try:
        packages = await solve_environment(arguments.environment_file, device, cuda_version)
    except SolverError as error:
        print(error, describe_solver_failure(device, cuda_version), sep="\n", file=sys.stderr)
        return 1
    for package in packages:
        if package.name.normalized in ("python", "pytorch", "detectron2"):
            print(f"  {package.name.normalized} {package.version} {package.build}")

    if not arguments.dry_run:
        print(f"Installing {len(packages)} packages in {arguments.prefix}", flush=True)
        await rattler.install(packages, arguments.prefix.absolute(), show_progress=False)
        (arguments.prefix / ".device").write_text(device)  # The Makefile reads this.
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment_file", type=Path)
    parser.add_argument("prefix", type=Path, help="the environment's directory")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--dry-run", action="store_true", help="solve, but install nothing")
    exit_status = asyncio.run(install_environment(parser.parse_args()))
    sys.stdout.flush()
    os._exit(exit_status)  # py-rattler can abort during interpreter shutdown.


if __name__ == "__main__":
    main()
