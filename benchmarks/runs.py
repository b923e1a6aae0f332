"""Running tools/train_net.py for a benchmark, and reading what it measured."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def train_and_read_metrics(
    output: Path, arguments: Sequence[str], num_threads: int = 0
) -> dict[str, float]:
    """Train into `output` and return the last line of its metrics.json.

    A finished run is not repeated and an interrupted one resumes, provided that its arguments
    were the same.
    """
    output.mkdir(parents=True, exist_ok=True)
    arguments_path = output / "arguments.json"
    results_path = output / "results.json"
    if arguments_path.exists() and json.loads(arguments_path.read_text()) != list(arguments):
        sys.exit(f"{output} holds a run with other settings. Remove it, or pass another --output.")
    if not results_path.exists():
        arguments_path.write_text(json.dumps(list(arguments)))
        print(f"Training in {output}", file=sys.stderr, flush=True)
        command = [sys.executable, str(ROOT / "tools" / "train_net.py"), "--resume", *arguments]
        environment = os.environ | ({"OMP_NUM_THREADS": str(num_threads)} if num_threads else {})
        process = subprocess.run(
            [*command, "OUTPUT_DIR", str(output)], env=environment, stdout=subprocess.DEVNULL
        )
        if process.returncode:
            sys.exit(f"The run in {output} failed.")
        results_path.write_text((output / "metrics.json").read_text().splitlines()[-1])
    return json.loads(results_path.read_text())
