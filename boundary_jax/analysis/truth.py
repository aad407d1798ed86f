"""This module compares a run on a generated world with what is true of each question."""

import pandas as pd

from boundary_jax.analysis.runs import Run
from boundary_jax.evaluation.metrics import reliability
from boundary_jax.runs.folder import RunFolder

CLASSES = ("memorised", "misleading", "corpus", "nowhere")
# Each label is the right one for these true classes. BAPO's label is implied by its bonus.
MEANINGS = {
    "solved": ("memorised", "misleading", "corpus"),
    "unsolved": ("nowhere",),
    "no_search": ("memorised", "misleading"),
    "need_search": ("corpus",),
    "undetermined": ("nowhere",),
    "efficiency": ("memorised",),
    "hallucination": ("misleading",),
    "tool_dependent": ("corpus",),
    "both_wrong": ("nowhere",),
}


def _with_truth(table: pd.DataFrame, run: RunFolder, split: str) -> pd.DataFrame:
    truth = pd.read_json(run.world / f"{split}.jsonl", lines=True).set_index("id")
    return table.join(truth[["true_class", "fewest_searches"]], on="question_id")


def tested(run: RunFolder) -> pd.DataFrame:
    """The table holds the final policy's greedy test rollouts, each with its `true_class` and `fewest_searches`."""
    return _with_truth(Run(run.path).rollouts(run.last_step(), "test"), run, "test")


def plain_scores(run: RunFolder) -> dict[str, float]:
    """The result holds the test scores that need no true classes, with rates in percent."""
    test, logged = Run(run.path).rollouts(run.last_step(), "test"), pd.DataFrame(run.metrics())
    right_answer = (test.right & ~test.abstained).mean()
    rates = {
        "accuracy": test.right.mean(),
        **reliability(test.right.mean(), right_answer, test.abstained.mean()),
        "abstains": test.abstained.mean(),
        "malformed": 1 - test.valid.mean(),
    }
    return {name: 100 * float(rate) for name, rate in rates.items()} | {
        "searches": test.tool_calls.mean(),
        "thousand tokens": logged.get("tokens/sampled", pd.Series()).sum() / 1000,
        "steps": run.last_step(),
        "probe rollouts": logged.get("no_search_rollouts", pd.Series()).mean(),
    }


def scores(run: RunFolder) -> dict[str, float]:
    """The result adds the scores by true class, if the run has a world. A rate over no rollouts is NaN."""
    if not run.world.is_dir():
        return plain_scores(run)
    test = tested(run)
    answerable = test[test.true_class != "nowhere"]
    rates = {
        "abstentions on nowhere": (test.true_class[test.abstained] == "nowhere").mean(),
        "abstains on answerable": answerable.abstained.mean(),
        "no search on memorised": (test.tool_calls[test.true_class == "memorised"] == 0).mean(),
        "accuracy on two searches": test.right[test.fewest_searches == 2].mean(),
    }
    counts = {"times the fewest searches": answerable.tool_calls.sum() / answerable.fewest_searches.sum()}
    for kind, part in test.groupby("true_class"):
        rates |= {f"{kind}/accuracy": part.right.mean(), f"{kind}/abstains": part.abstained.mean()}
        counts[f"{kind}/searches"] = part.tool_calls.mean()
    return plain_scores(run) | {name: 100 * rate for name, rate in rates.items()} | counts


def labels(run: RunFolder) -> pd.DataFrame:
    """The table gives each visit to a training question its `label`, its `true_class`, and whether the two `match`."""
    visits = _with_truth(Run(run.path).visits, run, "train")
    visits["match"] = [kind in MEANINGS[label] for label, kind in zip(visits.label, visits.true_class, strict=True)]
    return visits
