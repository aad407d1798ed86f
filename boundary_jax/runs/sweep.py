"""A sweep trains and tests configs with several seeds, in several processes. Finished work is not repeated."""

import contextlib
import io
import json
import math
import multiprocessing
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from ml_collections import ConfigDict
from tqdm import tqdm

from boundary_jax.config import with_overrides
from boundary_jax.data.jsonl import write_atomically
from boundary_jax.data.questions import read_questions
from boundary_jax.digests import digest, file_digest
from boundary_jax.errors import InputError
from boundary_jax.evaluation.records import rollout_records
from boundary_jax.runs.allocator import keep_freed_memory
from boundary_jax.runs.folder import RunFolder
from boundary_jax.runs.outputs import check_by_opening
from boundary_jax.runs.settings import Settings, resolve
from boundary_jax.trajectory import Question
from boundary_jax.world.folder import world_model

_TEACHER = "grpo"  # This config's run is the `frozen.model` of a config that needs one and names none.
_RECORD = "sweep.json"  # In each run's folder, it holds the fingerprints under which the run was made and tested.

Reporter = Callable[[Sequence[Path], Path], None]  # It writes a report on these run folders to this file.


def sweep(
    configs: Mapping[str, ConfigDict], seeds: Sequence[int], output: Path, workers: int, report: Reporter | None = None
) -> dict[tuple[str, int], RunFolder]:
    """Runs the sweep, and returns the runs by config and seed. A seed also makes the world, if there is one.

    A worker calls `report` on each run that it has tested, and on a finished run that has no report.
    """
    folders = {name: re.sub(r"[^\w.=]+", "-", name).strip("-.") for name in configs}
    if len({folder.lower() for folder in folders.values()}) < len(configs):
        raise InputError("two configs would share a folder, since their names differ only in marks or letter case")
    runs = {(name, seed): RunFolder(output / folders[name] / f"seed{seed}") for name in configs for seed in seeds}
    first, second = list[Callable[[], None]](), list[Callable[[], None]]()
    for (name, seed), run in runs.items():
        seeded = dict.fromkeys(("seed", "world.seed") if is_on_world(configs[name]) else ("seed",), seed)
        settings, jobs = resolve(with_overrides(configs[name], seeded)), first
        settings.require("data.train", "data.test")
        config = settings.config
        if settings.method.frozen_sizes() and not settings.frozen.model:
            if _TEACHER not in configs:
                raise InputError(
                    f"{name} learns from a trained model; add {_TEACHER} to the sweep, or set frozen.model"
                )
            config.frozen.model, jobs = str(runs[_TEACHER, seed].path), second
        jobs.append(partial(_train_and_test, config, run.path, report))
    needs_model = {name for name, config in configs.items() if is_on_world(config) and not config.model.name}
    unstarted = sorted({seed for (name, seed), run in runs.items() if name in needs_model and not run.has_begun()})
    shares_cores = workers > 1 or all(map(is_on_world, configs.values()))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (shares_cores,)) as pool:
        try:
            _run_all(pool, [partial(_pretrain, seed) for seed in unstarted], "pretrain (two minutes a world, once)")
            _run_all(pool, first, "train and test")
            _run_all(pool, second, f"train from {_TEACHER}, and test")
        finally:
            pool.shutdown(cancel_futures=True)
    return runs


def has_format_1(output: Path) -> bool:
    """Returns whether the folder holds a run that a sweep tested before sweeps kept records."""
    return any(not (path.parents[1] / _RECORD).exists() for path in output.glob("*/seed*/rollouts/test-*.jsonl"))


def is_on_world(config: ConfigDict) -> bool:
    return config.world.seed is not None


def _start_worker(on_one_core: bool) -> None:
    # A world's model is too small to gain from threads, and processes cannot share an accelerator's memory.
    if on_one_core:
        os.environ.update(JAX_PLATFORMS="cpu", PJRT_NPROC="1", TOKENIZERS_PARALLELISM="false")
    keep_freed_memory()


def _run_all(pool: Executor, jobs: Sequence[Callable[[], None]], title: str) -> None:
    futures = [pool.submit(_quietly, job) for job in jobs]
    for future in tqdm(as_completed(futures), title, len(jobs), unit="job", disable=not jobs):
        future.result()


def _quietly(job: Callable[[], None]) -> None:
    with contextlib.redirect_stderr(io.StringIO()):  # Progress bars of several processes would overwrite each other.
        job()


def _pretrain(seed: int) -> None:
    from boundary_jax.runs.assembly import keep_compiled_programs

    keep_compiled_programs()
    world_model(seed)


def _train_and_test(config: ConfigDict, workdir: Path, report: Reporter | None) -> None:
    """Trains and tests one run. It refuses a folder with another experiment, and repeats a test that is out of date."""
    from boundary_jax.evaluation.evaluator import Evaluator
    from boundary_jax.runs import identity
    from boundary_jax.runs.experiment import another_experiment
    from boundary_jax.runs.policy import load_agent
    from boundary_jax.runs.train import train

    check_by_opening(workdir / _RECORD, "sweep", rb'\{"origins": ')
    settings = resolve(config, run := RunFolder(workdir))
    origins = identity.of_origins(settings)
    record = json.loads((workdir / _RECORD).read_text()) if (workdir / _RECORD).exists() and run.has_begun() else {}
    if changes := identity.differences(record.get("origins", origins), origins):
        raise another_experiment(run, changes)
    if sum(row.get("tokens/sampled", 0) for row in run.metrics()[:-1]) >= (config.token_budget or math.inf):
        raise another_experiment(run, [f"it has trained past token_budget = {config.token_budget}"])
    if "tested" in record and record["tested"] == _tested_digest(settings, run):
        if report and not run.report.exists():
            report([workdir], run.report)
        return
    write_atomically(workdir / _RECORD, json.dumps({"origins": origins}))

    train(config, workdir)
    questions = _test_questions(settings, run)
    agent, step = load_agent(settings, run, questions=questions)
    evaluation = Evaluator(agent, settings.method, settings.seed).evaluate(questions)
    run.save_rollouts("test", step, rollout_records(*evaluation))
    if report:
        report([workdir], run.report)
    write_atomically(workdir / _RECORD, json.dumps({"origins": origins, "tested": _tested_digest(settings, run)}))


def _test_questions(settings: Settings, run: RunFolder) -> list[Question]:
    sources = [run.world / "test.jsonl"] if is_on_world(settings.config) else settings.data.test
    return [question for source in sources for question in read_questions(source)]


def _tested_digest(settings: Settings, run: RunFolder) -> str | None:
    """Returns the digest of the run's test rollouts and of all that they and its training follow from."""
    from boundary_jax.runs import assembly, identity
    from boundary_jax.runs.experiment import read_inputs

    if not (rollouts := run.rollouts("test", step := run.last_step())).exists():
        return None
    inputs, retriever = {"test": _test_questions(settings, run)}, assembly.make_retriever(settings.retrieval)
    trained = identity.of_training(settings, read_inputs(settings, run), retriever)
    weights = identity.weights_digest(run.start, run, step)
    tested = identity.of_evaluation(settings, run, step, weights, inputs, retriever)
    return digest([trained, settings.steps, settings.token_budget, tested, file_digest(rollouts)])
