"""Seeded faults, done to real training processes. Each must leave a run that ends as an unbroken one does.

python -m tests.faults FOLDER [--kills=30] [--seed=0]
"""

import argparse
import contextlib
import os
import random
import shlex
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import psutil

from boundary_jax.runs.folder import RunFolder
from boundary_jax.training.checkpoints import saved_steps
from tests import tiny
from tests.test_training import metrics, rollouts, weights

# `joint` has the most state: a stage that follows validation, and a history of probes.
FLAGS = (
    "--config.loss.kl=0.01", "--config.batching.questions_per_update=3", "--config.checkpoint.every=2",
    "--config.validation.every=3", "--config.method.switch_step=None", "--config.method.patience=1",
)  # fmt: skip
PRIVATE_MOUNTS = ("unshare", "--map-root-user", "--mount")


class Faults:
    def __init__(self, project, folder, steps, seed=0):
        self.folder, self.steps, self.rng = folder, steps, random.Random(seed)
        self.command = [sys.executable, "-m", "boundary_jax", "train", f"--config={project / 'tiny.py'}:joint", *FLAGS]
        self.environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
        self.environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        self.environment.pop("TQDM_DISABLE", None)  # The warm start's bar shows when it is under way.
        self.finish("unbroken")
        # Runs are cut from this one, and start where it stands.
        self.finish("begun", steps=6)

    def start(self, name, steps=None, wrap=lambda command: command, **environment):
        command = [*self.command, f"--workdir={self.folder / name}", f"--config.steps={steps or self.steps}"]
        with (self.folder / f"{name}.log").open("w") as log:
            return psutil.Popen(wrap(command), stdout=log, stderr=log, env=self.environment | environment)

    def said(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def finish(self, name, steps=None, **environment):
        assert self.start(name, steps, **environment).wait() == 0, self.said(name)

    def assert_ends_as_unbroken(self, name, **environment):
        self.finish(name, **environment)
        run, unbroken = self.folder / name, self.folder / "unbroken"
        assert metrics(run) == metrics(unbroken)
        assert rollouts(run) == rollouts(unbroken)
        jax.tree.map(np.testing.assert_array_equal, weights(run), weights(unbroken))

    def copy(self, name):
        return RunFolder(shutil.copytree(self.folder / "begun", self.folder / name))

    def kill(self, times):
        """One run, killed again and again. Returns how many kills came in each phase."""
        run, own_cache = RunFolder(self.folder / "killed"), {"BOUNDARY_JAX_CACHE": str(self.folder / "empty cache")}
        early = max(1, times // 10)
        later = [("checkpoint", "step", "start-up", "checkpoint", "step")[n % 5] for n in range(times - early)]
        phases = ["warm start"] * early + self.rng.sample(later, len(later))
        for phase in phases:
            process, started = self.start("killed", **own_cache), time.time()
            reached, longest_delay = {
                "warm start": (lambda: "warm start:" in self.said("killed"), 1.0),
                "start-up": (lambda: True, 6.0),
                "step": (lambda started=started: _written_since(run.path, "rollouts/train-*", started), 0.4),
                "checkpoint": (lambda started=started: _written_since(run.path, "checkpoints/*tmp*", started), 0.03),
            }[phase]
            self.wait_until(reached, process, "killed")
            time.sleep(self.rng.uniform(0, longest_delay))
            process.kill()
            assert process.wait() == -signal.SIGKILL, self.said("killed")
        self.assert_ends_as_unbroken("killed", **own_cache)
        return Counter(phases)

    def wait_until(self, reached, process, name):
        while not reached():
            assert process.poll() is None, self.said(name)
            time.sleep(0.002)

    def interrupt(self, number):
        name = signal.Signals(number).name
        run, process = self.copy(name), self.start(name)
        self.wait_until(lambda: run.last_step() > 6, process, name)
        time.sleep(self.rng.uniform(0, 0.2))
        children = process.children(recursive=True)
        process.send_signal(number)
        assert process.wait() == 130, self.said(name)
        assert not psutil.wait_procs(children, timeout=30)[1]  # The resource tracker ends just after its parent.
        assert saved_steps(run.checkpoints)[-1] == run.last_step() < self.steps
        self.assert_ends_as_unbroken(name)

    def damage(self, how):
        run = self.copy(how)
        largest = max((run.checkpoints / "6/weights").rglob("*"), key=lambda path: path.stat().st_size)
        data = bytearray(largest.read_bytes())
        data[len(data) // 2] ^= 1
        largest.write_bytes({"flipped": data, "cut": data[: len(data) // 2]}[how])
        self.assert_ends_as_unbroken(how)
        assert "checkpoints/6 cannot be read" in self.said(how)
        assert (run.checkpoints / "damaged-6").is_dir()

    def fill_disk(self, free_kb):
        """On a small file system that only this process can see."""
        name = f"full-{free_kb}"
        run, disk = self.copy(name), self.folder / f"{name}-after"
        before = saved_steps(run.checkpoints)
        script = f"""
            cp -a "$0" "$1" && mount -t tmpfs -o size=32m none "$0" && cp -a "$1/." "$0" || exit 99
            fallocate -l "$(($(df -k --output=avail "$0" | tail -1) - {free_kb}))K" "$0/filler"
            timeout 200 %s; status=$?
            rm -r "$0/filler" "$1" && cp -a "$0" "$1" && exit $status"""
        process = self.start(name, wrap=lambda c: [*PRIVATE_MOUNTS, "sh", "-c", script % shlex.join(c), run.path, disk])
        assert process.wait() == 1, self.said(name)
        assert any(cause in self.said(name).splitlines()[-1] for cause in ("disk is full", "No space")), self.said(name)
        assert saved_steps(disk / "checkpoints") == before
        self.assert_ends_as_unbroken(disk.name)


def _written_since(folder, pattern, moment):
    with contextlib.suppress(FileNotFoundError):  # A checkpoint's folder is renamed once it is whole.
        return any(path.stat().st_mtime > moment for path in folder.glob(pattern))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job, and its children, would ignore it.
    folder = options.folder.resolve()
    folder.mkdir(parents=True)
    faults = Faults(tiny.save_project(folder), folder, 12 + 2 * options.kills, options.seed)
    print("Killed during:", dict(faults.kill(options.kills)), flush=True)
    for fault, cases in {
        faults.interrupt: (signal.SIGINT, signal.SIGTERM),
        faults.damage: ("flipped", "cut"),
        faults.fill_disk: (8, 400),
    }.items():
        for case in cases:
            fault(case)
            print(f"Survived {fault.__name__}: {case!r}", flush=True)


if __name__ == "__main__":
    main()
