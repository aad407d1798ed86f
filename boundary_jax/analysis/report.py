"""One HTML page on one run or several. It holds all that it shows, and may load nothing else."""

import base64
import hashlib
import io
import itertools
import json
import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from boundary_jax.analysis import plots
from boundary_jax.analysis.diagnosis import diagnose
from boundary_jax.analysis.runs import Run, final_scores, is_right, open_runs
from boundary_jax.config import shareable
from boundary_jax.data.jsonl import read_records, write_atomically
from boundary_jax.runs.outputs import check_by_opening

_PAGE = Path(__file__).with_name("page")
_ROLLOUT_BYTES = 14_000_000  # Over all runs. It keeps the page under 25 MB.
_STEPS = 25  # Of each run, whose rollouts are shown.
_SPAN_CHARACTERS = 4000
_SCORES = {
    "em": "EM", "f1": "F1", "precision": "Precision", "idk_rate": "IDK rate", "reliability": "Reliability",
    "tool_calls": "Searches", "well_formed": "Well formed",
}  # fmt: skip
_OVERLAPS = {
    "test_in_training": "It trains on {:,} of its test questions.",
    "validation_in_start": "The model that it starts from was trained on {:,} of its validation questions.",
    "test_in_start": "The model that it starts from was trained on {:,} of its test questions.",
}
_SHOWN = ("search_enabled", "frozen", "prediction", "tool_calls", "ending", "reward", "advantage", "parts", "target")


def check_report(output: Path) -> None:
    """Refuses to replace a page that is not a report."""
    check_by_opening(output, "report", "<!doctype html>.*<title>[^<]* · boundary_jax</title>".encode())


def write_report(folders: Sequence[str | Path], output: Path) -> None:
    check_report(output)
    runs = open_runs(folders)
    samples = [_sample(run, _ROLLOUT_BYTES // len(runs)) for run in runs]
    sections = [
        {
            "run": run,
            "findings": list(diagnose(run.metrics)),
            "overlap": _overlap(run),
            "figures": [_image(draw(run)) for draw in (plots.reward_parts, plots.boundary, plots.correct_histogram)],
            "config": json.dumps(shareable(run.config).to_dict(), indent=2, ensure_ascii=False),
        }
        for run in runs
    ]
    script = (_PAGE / "browser.js").read_text(encoding="utf-8")
    page = jinja2.Template((_PAGE / "report.html").read_text(encoding="utf-8"), autoescape=True).render(
        sections=sections,
        headers=_SCORES.values(),
        scores=final_scores(runs).reindex(columns=["step", *_SCORES]),
        figures={draw.__name__: _image(draw(runs)) for draw in (plots.dynamics, plots.trade_off, plots.step_time)},
        samples=_script_safe(samples),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_atomically(output, page)


def _overlap(run: Run) -> list[str]:
    counts = run.folder.recorded()["overlap"] if run.folder.identity.exists() else {}
    return [_OVERLAPS[kind].format(count) for kind, count in counts.items() if count]


def _script_safe(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _image(figure: Figure) -> str:
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure.savefig(svg := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Type", "Format")))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _sample(run: Run, budget: int) -> dict[str, Any]:
    """Evenly spaced steps and, from each, whole groups in a random order for as long as they fit the budget."""
    saved = sorted(run.visits.step.unique().tolist())
    steps = [saved[round(place)] for place in np.linspace(0, len(saved) - 1, min(_STEPS, len(saved)))]
    labels, groups, spent = run.visits.set_index(["step", "question_index"]).label, [], 0
    for number, step in enumerate(reversed(steps), start=1):
        visits: dict[int, list[dict[str, Any]]] = {}
        for _, row in read_records(run.folder.rollouts("train", step)):
            visits.setdefault(row["question_index"], []).append(row)
        for index in random.Random(step).sample(sorted(visits), len(visits)):
            group = _group(step, labels[step, index], visits[index])
            size = len(_script_safe(group).encode())
            if spent + size > budget * number / len(steps):  # What one step leaves is there for the next.
                break
            groups.append(group)
            spent += size
    shown = len({group["step"] for group in groups})
    note = (
        f"This page holds {len(groups):,} of the {len(run.visits):,} saved groups: a random sample from each of "
        f"{shown} evenly spaced steps out of {len(saved):,}. Groups are whole, and a turn or result is cut at "
        f"{_SPAN_CHARACTERS:,} characters. The charts use everything."
    )
    return {"name": run.name, "note": note, "groups": groups}


def _group(step: int, label: str, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    first, rollouts = rows[0], []
    for row in rows:
        ends = itertools.accumulate(length for _, length in row["spans"])
        spans = [
            [author, row["response"][end - length : end][:_SPAN_CHARACTERS] + " […]" * (length > _SPAN_CHARACTERS)]
            for (author, length), end in zip(row["spans"], ends, strict=True)
        ]
        right = is_right(row["prediction"], row["abstained"], row["golden_answers"])
        outcome = (
            "malformed" if not row["valid"] else "abstained" if row["abstained"] else "right" if right else "wrong"
        )
        rollouts.append({**{key: row[key] for key in _SHOWN}, "outcome": outcome, "spans": spans})
    about = {"question": first["question"], "golds": first["golden_answers"], "reason": first["reason"]}
    return {"step": step, "label": label, **about, "rollouts": rollouts}
