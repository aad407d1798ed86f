"""One host of a run, under the launcher's supervisor. It notes what it does, in a file that all hosts append to.

usage: python -m tests.watched_host EVENTS SLOW_UPDATE train FLAG ...
The update with that number, counted from 1 in this process, takes 30 s longer.
"""

import itertools
import os
import sys
import time

from tests.sglang import LAUNCH


def supervise():
    sys.path.append(str(LAUNCH))
    from processes import Command, Interrupted, Process, Supervisor

    command = Command([sys.executable, "-m", __spec__.name, *sys.argv[1:]], {"SUPERVISED": "1"})
    try:
        with Supervisor({}) as supervisor:
            return supervisor.run(Process("the trainer", lambda: command), grace=600)
    except Interrupted as interrupted:
        return 128 + interrupted.args[0]


def train(events, slow_update):
    import jax
    from jax.experimental import multihost_utils

    from boundary_jax.cli.main import main
    from boundary_jax.rollout.collector import Collector
    from boundary_jax.training.update import Trainer

    def note(event):
        with open(events, "a") as file:
            file.write(f"{jax.process_index()} {event}\n")

    def watch(owner, name, before=lambda: None):
        original = getattr(owner, name)

        def watched(*args, **options):
            note(f"enters {name}")
            before()
            result = original(*args, **options)
            note(f"leaves {name}")
            return result

        setattr(owner, name, watched)

    updates = itertools.count(1)
    watch(Trainer, "step", lambda: time.sleep(30 * (next(updates) == int(slow_update))))
    watch(Collector, "sample")
    watch(multihost_utils, "broadcast_one_to_all")
    main()


if __name__ == "__main__":
    sys.exit(train(sys.argv.pop(1), sys.argv.pop(1)) if os.environ.get("SUPERVISED") else supervise())
