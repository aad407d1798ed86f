"""This module holds the figures that the papers report, and how they were measured."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from boundary_jax.configs.base import MULTI_HOP, SINGLE_HOP

# These are the sizes of the full test sets, under their names in `data.benchmarks`.
FULL_SIZES = {
    "nq": 3610, "triviaqa": 11313, "popqa": 14267,
    "hotpotqa": 7405, "2wikimultihopqa": 12576, "musique": 2417, "bamboogle": 125,
}  # fmt: skip
_3B, _7B = "Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen2.5-7B-Instruct"


class Line(NamedTuple):
    """A line holds one row of a paper's table. Rates are in percent, and EM is that of `rewards.official`."""

    backbone: str
    benchmarks: Sequence[str]  # Several are averaged.
    metric: str
    grpo: float
    method: float


class Paper(NamedTuple):
    lines: Sequence[Line]
    by_questions: bool  # If it is true, an average weighs each benchmark by its size.
    sizes: Mapping[str, int] = FULL_SIZES


def _lines(backbone: str, benchmarks: Sequence[str], figures: Mapping[str, tuple[float, float]]) -> list[Line]:
    return [Line(backbone, benchmarks, metric, *pair) for metric, pair in figures.items()]


def _akbe(backbone: str, benchmarks: Sequence[str], grpo: Sequence[float], akbe: Sequence[float]) -> list[Line]:
    metrics = ("em", "tool_calls", "tool_productivity")
    return [Line(backbone, benchmarks, *line) for line in zip(metrics, grpo, akbe, strict=True)]


PAPERS = {
    "bapo": Paper(
        [
            Line(_7B, ["hotpotqa"], "judged/reliability", 60.0, 65.5),
            Line(_7B, ["musique"], "judged/reliability", 29.5, 36.6),
            Line(_7B, ["2wikimultihopqa"], "judged/reliability", 59.5, 63.3),
            Line(_7B, ["bamboogle"], "judged/reliability", 57.6, 61.2),
            Line(_7B, MULTI_HOP, "judged/reliability", 51.7, 56.7),
        ],
        by_questions=False,
        sizes={**dict.fromkeys(MULTI_HOP, 200), "bamboogle": 125},
    ),
    "saas": Paper(
        [
            *_lines(
                _7B,
                SINGLE_HOP + MULTI_HOP,
                {
                    "judged/accuracy": (50.2, 48.7),
                    "tool_calls": (2.94, 0.97),
                    "judged/step_over_search": (15.4, 6.3),
                    "judged/question_over_search": (100, 45.9),
                },
            ),
            *_lines(_3B, SINGLE_HOP + MULTI_HOP, {"judged/accuracy": (46.5, 45.8), "tool_calls": (2.26, 1.13)}),
            *_lines(
                "Qwen/Qwen3-4B-Instruct-2507",
                SINGLE_HOP + MULTI_HOP,
                {"judged/accuracy": (53.6, 52.8), "tool_calls": (2.21, 1.25)},
            ),
        ],
        by_questions=False,
    ),
    "akbe": Paper(
        [
            *_akbe("Qwen/Qwen3-4B", MULTI_HOP, (45.40, 3.16, 14.33), (46.82, 2.60, 18.01)),
            *_akbe("Qwen/Qwen3-4B", SINGLE_HOP, (54.97, 1.41, 38.99), (55.90, 1.16, 48.19)),
            *_akbe(_7B, MULTI_HOP, (43.19, 3.77, 11.45), (45.24, 2.94, 15.39)),
            *_akbe(_7B, SINGLE_HOP, (53.96, 1.05, 51.39), (54.59, 1.00, 54.59)),
        ],
        by_questions=True,
    ),
}
