"""Steps of this project's engine and trainer, at the settings of `grpo:small`. compare.py starts this."""

import itertools
import json
import sys

import jax

from boundary_jax.config import with_overrides
from boundary_jax.engines.jax_engine import JaxEngine
from boundary_jax.engines.prefix_cache import PrefixCache
from boundary_jax.rewards.method import Signal
from boundary_jax.runs import assembly
from boundary_jax.runs.allocator import keep_freed_memory
from boundary_jax.runs.settings import resolve
from boundary_jax.training import examples, packing
from boundary_jax.training.settings import LossSettings
from boundary_jax.trajectory import Group

from workload import Stopwatch, Workload


def turn_off(technique: str) -> None:
    """For the ablation."""
    if technique == "skipping":
        with_flat = LossSettings(entropy=1e-30)
        reinforced = examples._rl_examples
        examples._rl_examples = lambda part, _, rng: reinforced(part, with_flat, rng)
    elif technique == "trees":
        packing._common_prefix = lambda *_: 0
    elif technique == "prefix_cache":
        salts, hold_child = itertools.count(), PrefixCache.hold_child
        PrefixCache.hold_child = lambda self, parent, token: hold_child(self, parent, ~next(salts))
    elif technique == "compaction":
        JaxEngine._decode_rows = property(lambda self: [self.concurrency], lambda self, rows: None)
    else:
        raise SystemExit(f"no technique is called {technique}")


def main(name: str, run: str, base_model: str, dtype: str, changes: str = "{}") -> None:
    keep_freed_memory()  # The `train` command does this too.
    watch, work = Stopwatch(), Workload(name, run, base_model)
    settings = json.loads(changes)
    for technique in settings.pop("without", ()):
        turn_off(technique)
    config, size = resolve(with_overrides(work.config, {"model.dtype": dtype, **settings})), work.group_size
    assembly.keep_compiled_programs()
    trainer, spec = assembly.make_trainer(config, work.model), assembly.make_spec(config.model, work.model)
    engine = assembly.make_engine(config.rollout, spec, work.model, work.env.tokenizer)
    engine.load(trainer.weights, 0)
    while True:
        watch.wait()
        rollouts, rewards = work.sample(engine, watch.step)
        watch.sampled(rollouts, rewards)
        questions = work.questions(watch.step)
        groups = [Group(n, q, "search", tuple(rollouts[n * size : (n + 1) * size])) for n, q in enumerate(questions)]
        signals = [Signal(rewards[n * size : (n + 1) * size]) for n in range(len(questions))]
        updates = examples.minibatches(groups, signals, len(questions), config.loss, work.env.prompt, str(watch.step))
        metrics = trainer.step(updates)
        engine.load(trainer.weights, watch.step)
        jax.block_until_ready(jax.live_arrays())
        watch.report(metrics["tokens/computed"])


if __name__ == "__main__":
    main(*sys.argv[1:])
