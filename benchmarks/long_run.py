"""Memory and disk over a long run on the world.

python benchmarks/long_run.py FOLDER [STEPS]
"""

import subprocess
import sys
import time

import psutil
from tabulate import tabulate

from boundary_jax.runs.folder import RunFolder

_READINGS = 8


def megabytes(run: RunFolder) -> list[int]:
    """Of checkpoints, rollouts, and all the rest. `du` passes over a file that is removed while it counts."""
    listing = subprocess.run(["du", "-sm", run.checkpoints, run.path / "rollouts", run.path], capture_output=True)
    return [int(line.split()[0]) for line in listing.stdout.splitlines()]


def main(folder: str, steps: str = "2000") -> None:
    run, rows = RunFolder(folder), []
    flags = ["--config=joint:world", f"--workdir={folder}", f"--config.steps={steps}"]
    with psutil.Popen([sys.executable, "-m", "boundary_jax", "train", *flags]) as process:
        for reading in range(1, _READINGS + 1):
            memory = 0
            while run.last_step() < reading * int(steps) // _READINGS:
                if process.poll() is not None:
                    sys.exit("The run ended early.")
                memory = max(memory, process.memory_info().rss)
                time.sleep(1)
            rows.append([run.last_step(), memory >> 20, *megabytes(run)])
    print(
        tabulate(rows, ["step", "most memory since the last, MB", "checkpoints", "rollouts", "other files"], "github")
    )
    print("Checkpoints kept:", *sorted(path.name for path in run.checkpoints.iterdir()))
    sys.exit(process.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
