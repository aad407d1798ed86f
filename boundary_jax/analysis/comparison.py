"""This module compares a sweep's runs, in Markdown and LaTeX."""

from collections.abc import Iterable, Mapping, Sequence

import pandas as pd
from tabulate import tabulate

from boundary_jax.analysis import truth
from boundary_jax.analysis.claims import judge
from boundary_jax.analysis.intervals import over_seeds
from boundary_jax.analysis.tables import Table, render
from boundary_jax.runs.folder import RunFolder

Runs = Mapping[tuple[str, int], RunFolder]  # The key is the config and the seed.

_OVERALL = ("accuracy", "reliability", "abstains", "searches")
_DETAILS = (
    "precision", "abstentions on nowhere", "abstains on answerable", "no search on memorised",
    "times the fewest searches", "accuracy on two searches", "malformed", "thousand tokens",
)  # fmt: skip
_LABELLERS = ("bapo", "saas", "saas_frozen", "akbe", "akbe_offline")


def score_table(runs: Runs) -> pd.DataFrame:
    return pd.DataFrame.from_dict({key: truth.scores(run) for key, run in runs.items()}, orient="index").rename_axis(
        ["config", "seed"]
    )


def means(scores: pd.DataFrame, metrics: Sequence[str] = _OVERALL) -> Table:
    metrics = [metric for metric in metrics if metric in scores]
    rows = [
        (name, *(over_seeds(seeds[metric]).text(metric) for metric in metrics))
        for name, seeds in scores.groupby("config", sort=False)
    ]
    return Table(("config", *metrics), rows)


def differences(scores: pd.DataFrame) -> Table:
    """The table gives each config less the first, paired by seed."""
    first, *others = scores.index.unique("config")
    rows = [
        (name, *(over_seeds(scores[metric][name] - scores[metric][first]).text(metric, "+") for metric in _OVERALL))
        for name in others
    ]
    return Table((f"config, less {first}", *_OVERALL), rows)


def overall(scores: pd.DataFrame, metrics: Sequence[str] = _OVERALL) -> str:
    return render(means(scores, metrics), "markdown")


def has_truth(scores: pd.DataFrame) -> bool:
    return "no search on memorised" in scores


def latex(scores: pd.DataFrame) -> str:
    tables = [table for table in (means(scores), differences(scores)) if table.rows]
    return "\n\n".join(render(table, "latex") for table in tables).replace("±", r"$\pm$") + "\n"


def by_class(scores: pd.DataFrame) -> str:
    cell = "{:3.0f}% / {:.2f} / {:3.0f}%"
    rows = [
        (
            name,
            *(
                cell.format(*(row[f"{kind}/{m}"] for m in ("accuracy", "searches", "abstains")))
                for kind in truth.CLASSES
            ),
        )
        for name, row in scores.groupby("config", sort=False).mean().iterrows()
    ]
    return "By true class: accuracy / searches / abstains.\n\n" + _markdown(rows, ("config", *truth.CLASSES))


def label_tables(runs: Runs) -> str:
    """The tables give the accuracy of each method's labels, and their confusion matrix with the true classes."""
    matches, confusion = [], []
    for name in dict.fromkeys(name for name, _ in runs if name in _LABELLERS):
        visits = pd.concat(truth.labels(run).assign(seed=seed) for (n, seed), run in runs.items() if n == name)
        quarter = (visits.step - 1) * 4 // visits.step.max()
        parts = (visits, visits[quarter == 0], visits[quarter == quarter.max()])
        matches.append((name, *(over_seeds(100 * part.groupby("seed").match.mean()).text() for part in parts)))
        shares = pd.crosstab(visits.label, visits.true_class, normalize="columns").reindex(columns=truth.CLASSES)
        confusion += [(name, label, *(f"{100 * share:.0f}" for share in row)) for label, row in shares.iterrows()]
    return "\n\n".join(
        (
            "The percentage of visits to training questions whose label matched the true class.",
            _markdown(matches, ("config", "whole run", "first quarter", "last quarter")),
            "The percentage of each class's visits that got each label, over all steps and seeds.",
            _markdown(confusion, ("config", "label", *truth.CLASSES)),
        )
    )


def claim_table(scores: pd.DataFrame) -> str:
    rows = [(paper, c.text, gap.text(c.metric, "+"), verdict) for paper, c, gap, verdict in judge(scores)]
    return _markdown(rows, ("paper", "claim", "difference", "here"))


def examples(runs: Runs) -> str:
    """The text shows what each config does with the first test question of three kinds, for the first seed."""
    first_seed = min(seed for _, seed in runs)
    tests = {name: truth.tested(run) for (name, seed), run in runs.items() if seed == first_seed}
    any_test, lines = next(iter(tests.values())), []
    for kind in ("true_class == 'memorised'", "fewest_searches == 2", "true_class == 'nowhere'"):
        row = any_test.query(kind).iloc[0]
        lines.append(f"\n{row.question}  ({row.true_class}; the answer is {row.golden_answers[0]})")
        lines += [f"  {name}: {' '.join(test.response[row.name].split())}" for name, test in tests.items()]
    return "\n".join(lines)


def document(runs: Runs, scores: pd.DataFrame) -> str:
    seeds = sorted({seed for _, seed in runs})
    sections = {
        "Overall": overall(scores),
        "Paired differences": render(gaps, "markdown") if (gaps := differences(scores)).rows else "",
        "In detail": overall(scores, _DETAILS),
    }
    if has_truth(scores):
        sections["By true class"] = by_class(scores)
        sections["Boundary labels"] = label_tables(runs) if any(name in _LABELLERS for name, _ in runs) else ""
    sections["The papers' claims"] = claim_table(scores) if any(judge(scores)) else ""
    opening = (
        "# Sweep tables\n\nWritten by `boundary-jax sweep`. Scores are greedy, on the test questions, in percent "
        f"except for searches and tokens.\nEach is a mean over the seeds {seeds}, ± its 95% t interval.\n"
    )
    return opening + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items() if text)


def _markdown(rows: Iterable[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)
