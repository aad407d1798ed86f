"""This module sets a paper's table and analyses beside ours, with every reason why a cell cannot be compared."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from boundary_jax.analysis.curves import step_seconds
from boundary_jax.analysis.published import PAPERS, Line, Paper
from boundary_jax.analysis.runs import Run
from boundary_jax.analysis.tables import Cell, Table, render
from boundary_jax.config import leaves, load_config, restore_config
from boundary_jax.evaluation.results import Result, Row, estimates, official_values, paired, row_counts
from boundary_jax.rules import Rule
from boundary_jax.runs import wiki18
from boundary_jax.runs.settings import resolve
from boundary_jax.schema import fields_with

# These must be the preset's for a figure to be the paper's experiment. Prompts differ between its two runs.
_SETTINGS = (
    "data.train",
    "data.questions_per_step",
    "optimizer.",
    "loss.",
    "eval.",
    "model.lora_rank",
    *(path for path in fields_with(Rule.EXPORTED) if not path.startswith("prompt.")),
)


def reproduction(name: str, grpo: Result, method: Result, style: str = "text") -> str:
    paper, backbone = PAPERS[name], method.summary["config"]["model"]["name"]
    lines = [line for line in paper.lines if line.backbone == backbone]
    lines = lines or [line for line in paper.lines if line.backbone == paper.lines[0].backbone]
    notes, rows = list[str](), list[list[Cell]]()
    for line in lines:
        cells: list[Cell] = []
        for result, published in ((grpo, line.grpo), (method, line.method)):
            reasons = list(_objections(name, line, result))
            notes += [reason for reason in reasons if reason not in notes]
            marks = ",".join(str(number) for number in sorted(notes.index(reason) + 1 for reason in reasons))
            ours = _ours(paper, line, result)
            cells += [f"{published:g}", "n/a" if math.isnan(ours) else f"{ours:.2f}" + f" ({marks})" * bool(marks)]
        tested = line.benchmarks[0] if len(line.benchmarks) == 1 else f"mean of {', '.join(line.benchmarks)}"
        rows.append([tested, line.metric.removeprefix("judged/"), *cells])
    own = name.upper()
    tables = [
        Table(["test set", "metric", "GRPO, paper", "GRPO, ours", f"{own}, paper", f"{own}, ours"], rows),
        Table(["mark", "not comparable, because"], list(enumerate(notes, start=1))),
        Table(["analysis", "GRPO", own], list(_analyses(grpo, method))),
    ]
    return "\n\n".join(render(table, style) for table in tables if table.rows)


def _parts(line: Line, result: Result) -> dict[str, list[Row]]:
    parts = {name: [row for row in result.rows if row["benchmark"] == name] for name in line.benchmarks}
    return {name: part for name, part in parts.items() if part}


def _ours(paper: Paper, line: Line, result: Result) -> float:
    """Answers are scored by the official scorer. Without a judge, the proxy of a judged metric stands in."""
    parts = list(_parts(line, result).values())
    if paper.by_questions and parts:
        parts = [[row for part in parts for row in part]]
    plain = line.metric.removeprefix("judged/")
    values = [
        next((metrics[name] for name in (line.metric, plain, f"proxy/{plain}") if name in metrics), math.nan)
        for metrics in map(official_values, parts)
    ]
    defined = [value for value in values if not math.isnan(value)]
    return fmean(defined) * (1 if plain == "tool_calls" else 100) if defined else math.nan


def _objections(name: str, line: Line, result: Result) -> Iterator[str]:
    summary, preset = result.summary, resolve(load_config(name)).config
    if summary["config"]["model"]["name"] != line.backbone:
        yield f"the paper's model is {line.backbone}"
    ours = dict(leaves(restore_config(summary["config"])))
    changed = [path for path, value in leaves(preset) if path.startswith(_SETTINGS) and ours[path] != value]
    if changed := ["steps"] * (summary["step"] != preset.steps) + changed:
        yield f"these differ from the preset: {', '.join(dict.fromkeys(path.partition('.')[0] for path in changed))}"
    if summary["index"]["url"]:
        yield "what the retrieval server searched is not recorded; the paper uses E5 over wiki-18"
    elif Path(summary["index"]["index"] or "").name != wiki18.index_file().name:
        yield "the paper searches wiki-18 with E5"
    if {n: len(part) for n, part in _parts(line, result).items()} != {
        n: PAPERS[name].sizes[n] for n in line.benchmarks
    }:
        yield "the test sets are not the paper's: some are missing, or have another size"
    if line.metric.startswith("judged/"):
        yield f"the judge is {summary['judge']}" if summary["judge"] else "the paper has an LLM judge; this is a proxy"
    if name == "bapo":
        yield "the paper trains on 5,000 questions of its own choice"


def _analyses(grpo: Result, method: Result) -> Iterator[Sequence[Cell]]:
    ours, theirs = paired(method.rows, grpo.rows)
    refused = [other for row, other in zip(ours, theirs, strict=True) if row["abstained"]]
    errors = [1 - counts.get("judged/em", counts["official/em"]) for counts in map(row_counts, refused)]
    yield [
        f"error rate on the {len(refused)} questions that the method refuses",
        round(fmean(errors), 3) if errors else "n/a",
        "",
    ]
    both = [estimates(result.rows) for result in (grpo, method)]
    for metric, title in {"no_search_share": "share with no search", "response_tokens": "response tokens"}.items():
        yield [title, *(found[metric] for found in both)]
    if not all(result.summary["run"] and Path(result.summary["run"]).is_dir() for result in (grpo, method)):
        return
    runs = [Run(result.summary["run"], str(number)) for number, result in enumerate((grpo, method))]
    yield ["seconds per step", *step_seconds(runs).drop(columns="validation", errors="ignore").sum(axis=1).round(2)]
    for column, title in {"right": "with search", "right_without_search": "without search"}.items():
        counts = [run.visits[column].value_counts().sort_index() for run in runs]
        drawn = [column == "right" or run.metrics.no_search_rollouts.any() for run in runs]
        cells = [
            " ".join(f"{right}:{n}" for right, n in own.items()) * int(d) for own, d in zip(counts, drawn, strict=True)
        ]
        yield [f"training groups by right rollouts {title}", *cells]
