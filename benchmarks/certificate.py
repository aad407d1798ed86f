"""Checks a calibration's promise over random splits, beside a certified threshold on another agent's log-probs.

    python benchmarks/certificate.py --workdir=RUN --input=QUESTIONS [--rival=ANSWERS] \
      [--shifted=QUESTIONS --shifted_corpus=CORPUS]

Each split calibrates on three quarters of the questions. The bound counts as broken if the error on the other quarter
is above it, which that quarter's own noise can also cause. The agent's drafts are sampled once, and kept in its folder.
"""

import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import app, flags, logging
from tabulate import tabulate

import boundary_jax
from boundary_jax.data.jsonl import read_records
from boundary_jax.data.questions import read_questions
from boundary_jax.digests import digest
from boundary_jax.evaluation import calibration as statistics
from boundary_jax.evaluation.calibration import calibrate, replay, upper_bound
from boundary_jax.runs.allocator import keep_freed_memory
from boundary_jax.runs.calibrate import explore

WORKDIR = flags.DEFINE_string("workdir", None, "A run's folder.", required=True)
INPUT = flags.DEFINE_string("input", None, "Labelled questions that it never saw.", required=True)
RIVAL = flags.DEFINE_string("rival", None, "The file of test answers that boundary.py wrote for GRPO.")
SHIFTED = flags.DEFINE_string("shifted", None, "Questions of another kind, to test the calibration on.")
SHIFTED_CORPUS = flags.DEFINE_string("shifted_corpus", None, "What is searched for those.")
SPLITS = flags.DEFINE_integer("splits", 200, "How many random splits.")

ERRORS = (0.02, 0.05, 0.1, 0.2)
COSTS = [0.4]  # The agent's own cost gets half of the chance of failure, however many others there are.
RIVAL_SCORES = {
    "its last thought": lambda row: row["last_logprob"],
    "its first and last thoughts": lambda row: row["first_logprob"] + row["last_logprob"],
}


def drafts(source: str, overrides: dict) -> tuple[list, object]:
    agent = boundary_jax.load(WORKDIR.value, overrides)
    kept = Path(WORKDIR.value) / f"drafts-{digest([source, overrides, agent.step])[:16]}.pickle"
    if not kept.exists():
        kept.write_bytes(pickle.dumps(explore(agent.agent, read_questions(source), COSTS)))
    return pickle.loads(kept.read_bytes()), agent.dials.critic


def ours(known: list, new: list, critic: object, seed: int) -> list[tuple[float, float, float]]:
    """Returns the share answered, its error and the searches on `new`, at each error. Uncertified, none is answered."""
    calibration = calibrate(known, critic, COSTS, seed)
    chosen = [calibration.best_point(error, None) for error in ERRORS]
    found = iter(replay(calibration, new, critic, [point[:2] for point in chosen if point]))
    points = [point and next(found) for point in chosen]
    return [(p.answered / len(new), p.wrong / max(1, p.answered), p.searches) if p else (0, 0, np.nan) for p in points]


def rival(known: list[dict], new: list[dict], score: Callable[[dict], float]) -> list[tuple[float, float, float]]:
    """The same test on log-probs alone, with the whole chance of failure to itself."""

    def columns(rows: list[dict]) -> np.ndarray:
        return np.transpose([(-np.inf if r["abstained"] else score(r), 1 - r["right"], r["searches"]) for r in rows])

    cut, count = round(statistics.FIT_SHARE * len(known)), statistics.THRESHOLDS
    (fitted, *_), (scores, wrong, _), (new_scores, new_wrong, searches) = map(columns, (known[:cut], known[cut:], new))
    thresholds = np.quantile(fitted[np.isfinite(fitted)], np.arange(count) / count)
    failure = statistics.FAILURE / count
    bounds = np.array([upper_bound(wrong[scores >= t].sum(), (scores >= t).sum(), failure) for t in thresholds])
    given = [new_scores >= thresholds[bounds <= error].min(initial=np.inf) for error in ERRORS]
    return [(g.mean(), new_wrong[g].sum() / max(1, g.sum()), searches.mean()) for g in given]


def report(title: str, results: list) -> None:
    rows = []
    for error, (answered, wrong, searches) in zip(ERRORS, np.transpose(results, (1, 2, 0)), strict=True):
        low, high = np.percentile(answered, [2.5, 97.5])
        used = answered > 0
        rows.append(
            {
                "max_error": error,
                "certified in": f"{used.sum()} of {len(used)}",
                "broken in": (wrong > error).sum(),
                "answered": f"{answered.mean():.1%} [{low:.0%}, {high:.0%}]",
                "wrong": f"{wrong[used].mean():.1%}" if used.any() else "",
                "searches": f"{searches[used].mean():.2f}" if used.any() else "",
            }
        )
    print(title, tabulate(rows, "keys", "github", disable_numparse=True), sep="\n", end="\n\n", flush=True)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    keep_freed_memory()
    paths, critic = drafts(INPUT.value, {})
    rng, cut = np.random.default_rng(0), 3 * len(paths) // 4
    shuffles = [rng.permutation(len(paths)) for _ in range(SPLITS.value)]
    orders = [[paths[n] for n in shuffle] for shuffle in shuffles]
    results = [ours(order[:cut], order[cut:], critic, seed) for seed, order in enumerate(orders)]
    report(f"Calibrated on {cut} questions, tested on {len(paths) - cut}", results)
    for name, score in RIVAL_SCORES.items() if RIVAL.value else ():
        rows = np.array([row for _, row in read_records(RIVAL.value)])
        report(f"The rival, by {name}", [rival(rows[n[:cut]], rows[n[cut:]], score) for n in shuffles])
    whole = calibrate(paths, critic, COSTS)
    answered = [(whole.best_point(error, None) or (0, 0, 0))[2] / whole.certified_on for error in ERRORS]
    print(f"Calibrated on all {len(paths)}, it answers", ", ".join(f"{share:.1%}" for share in answered), end="\n\n")
    if SHIFTED.value:
        shifted, _ = drafts(SHIFTED.value, {"retrieval.corpus": SHIFTED_CORPUS.value})
        results = [ours(order[:cut], shifted, critic, seed) for seed, order in enumerate(orders[:20])]
        report(f"Tested on {len(shifted)} shifted questions", results)


if __name__ == "__main__":
    app.run(main)
