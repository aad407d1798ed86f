"""This module gathers the parts of the report, and fills in the page's templates."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from boundary_jax.analysis import diagnosis
from boundary_jax.analysis.curves import step_seconds
from boundary_jax.analysis.report import charts, glossary
from boundary_jax.analysis.report.headline import held_out_sets, score_lines
from boundary_jax.analysis.report.sample import sample_questions, script_json
from boundary_jax.analysis.runs import Run, open_runs
from boundary_jax.config import shareable
from boundary_jax.data.jsonl import write_atomically
from boundary_jax.runs.outputs import check_by_opening

PAGE_BYTES = 14_500_000

_PAGE = Path(__file__).with_name("page")
# The scripts share one scope, and each may use what those before it define.
_SCRIPTS = (
    "dom", "data", "url", "step_chart", "path_chart", "bar_chart", "chart", "filters", "list", "tree", "card",
    "question", "main",
)  # fmt: skip
_OVERLAPS = {
    "test_in_training": "It trains on {:,} of its test questions.",
    "validation_in_start": "The model that it starts from was trained on {:,} of its validation questions.",
    "test_in_start": "The model that it starts from was trained on {:,} of its test questions.",
}
_SAMPLE_NOTE_BYTES = 2000


def check_report(output: Path) -> None:
    """The check raises InputError if `output` exists and is not a report."""
    check_by_opening(output, "report", "<!doctype html>.*<title>[^<]* · boundary_jax</title>".encode())


def write_report(
    folders: Sequence[str | Path],
    output: Path,
    evaluations: Sequence[str | Path] = (),
    questions: Sequence[str] = (),
    page_bytes: int = PAGE_BYTES,
) -> None:
    """The page covers these runs. Their rollouts get what the rest of the page leaves of `page_bytes`.

    `evaluations` are outputs of `eval`, which become their runs' tests. A question that contains any of `questions` is
    never left out.
    """
    check_report(output)
    runs = open_runs(folders, evaluations)
    loader = jinja2.FileSystemLoader(_PAGE)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["script_json"] = script_json
    template, context = environment.get_template("report.html"), _assets() | _contents(runs)
    budget = page_bytes - len(template.render(context, sample=None).encode()) - _SAMPLE_NOTE_BYTES
    write_atomically(output, template.render(context, sample=sample_questions(runs, budget, questions)))


def _assets() -> dict[str, Any]:
    def read(path: Path) -> str:
        return path.read_text(encoding="utf-8")

    vendor = _PAGE / "vendor"
    scripts = [f"/*\n{read(vendor / 'uPlot.LICENSE')}*/\n{read(vendor / 'uPlot.iife.min.js')}"]
    scripts += [read(_PAGE / "scripts" / f"{name}.js") for name in _SCRIPTS]
    return {
        "styles": [read(path) for path in (vendor / "uPlot.min.css", *sorted(_PAGE.glob("styles/*.css")))],
        "scripts": scripts,
        "script_hashes": [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    }


def _contents(runs: Sequence[Run]) -> dict[str, Any]:
    held_out = held_out_sets(runs)
    used = {label for run in runs for label in run.visits.label.unique()}
    return {
        "runs": [_section(number, run) for number, run in enumerate(runs)],
        "scores": {title: list(score_lines(passes)) for title, passes in held_out.items()},
        "dynamics": charts.dynamics(runs),
        "trade_offs": charts.trade_offs(runs),
        "confidence": [chart for title, passes in held_out.items() for chart in charts.confidence(title, passes, runs)],
        "seconds": step_seconds(runs),
        "metrics": glossary.METRICS,
        "terms": glossary.TERMS,
        "labels": {label: meaning for label, meaning in glossary.LABELS.items() if label in used},
        "fewest_steps": diagnosis.FEWEST_STEPS,
    }


def _section(number: int, run: Run) -> dict[str, Any]:
    overlap = run.folder.recorded()["overlap"] if run.folder.identity.exists() else {}
    return {
        "name": run.name,
        "colour": charts.colour(number),
        "method": run.config.method.path.rpartition(":")[2],
        "step": run.metrics.index[-1],
        "steps": run.config.steps,
        "saved_steps": len(run.rollout_files("train")),
        "switch_step": run.switch_step,
        "checked": diagnosis.can_diagnose(run.metrics),
        "findings": list(diagnosis.diagnose(run.metrics)),
        "overlap": [_OVERLAPS[kind].format(count) for kind, count in overlap.items() if count],
        "charts": charts.rewards_and_labels(run),
        "moves": run.label_moves(),
        "config": json.dumps(shareable(run.config).to_dict(), indent=2, ensure_ascii=False),
    }
