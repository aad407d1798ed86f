"""Rollouts as JSON rows: what a run saves, and what `score` reads and writes."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from boundary_jax.data.jsonl import fields_of, read_records
from boundary_jax.data.questions import golds_of
from boundary_jax.errors import InputError
from boundary_jax.protocol import TagProtocol
from boundary_jax.rewards.answers import against_golds
from boundary_jax.rewards.method import Choice, Method, Signal, checked_signal
from boundary_jax.trajectory import Action, Author, Group, Question, Span, Trajectory


def rollout_records(groups: Sequence[Group], signals: Sequence[Signal]) -> Iterator[dict[str, Any]]:
    for group, signal in zip(groups, signals, strict=True):
        for rollout, (trajectory, verdict) in enumerate(zip(group.trajectories, _verdicts(group, signal), strict=True)):
            yield {
                "question_id": group.question.id,
                "question_index": group.index,
                "question": group.question.text,
                "golden_answers": group.question.golds,
                "unanswerable": not group.question.golds,
                "search_enabled": group.search_enabled,
                "frozen": group.frozen,
                "response": trajectory.text,
                "spans": [[span.author, len(span.text)] for span in trajectory.spans],
                "tokens": len(trajectory.response),
                "ending": trajectory.ending,
                "weight_version": trajectory.weight_version,
                **verdict,
                **_decision_records(trajectory, [choice for choice in signal.choices if choice.rollout == rollout]),
            }


def _decision_records(trajectory: Trajectory, choices: Sequence[Choice]) -> dict[str, Any]:
    """Each decision gives its draft, the agent's estimates and, in training, what its branches earned."""
    if not trajectory.decisions:
        return {}

    def by_name(values: Mapping[Action, float]) -> dict[str, float]:
        return {action.name.lower(): round(value, 4) for action, value in values.items()}

    earned = {choice.decision: choice.earned for choice in choices}
    decisions = [
        {
            "draft": decision.draft.outcome.answer,
            "confidence": decision.confidence,
            "action": decision.action.name.lower(),
            "expected": by_name(decision.values),
            "earned": by_name(earned.get(number, {})),
        }
        for number, decision in enumerate(trajectory.decisions)
    ]
    return {"confidence": trajectory.confidence, "decisions": decisions}


def _verdicts(group: Group, signal: Signal) -> list[dict[str, Any]]:
    advantages, targets = signal.advantages, {target.rollout for target in signal.targets}
    return [
        {
            "prediction": outcome.answer,
            "valid": outcome.valid,
            "abstained": outcome.abstained,
            "tool_calls": outcome.searches,
            "reward": signal.rewards[index],
            "advantage": None if advantages is None else advantages[index],
            "label": signal.label,
            "target": index in targets,
            "parts": {name: changes[index] for name, changes in signal.parts.items() if changes[index]},
            "reason": signal.reason,
        }
        for index, outcome in enumerate(group.outcomes)
    ]


def score_file(path: str | Path, method: Method, protocol: TagProtocol, stage: int, seed: int) -> list[dict[str, Any]]:
    """The file's rows in their order, each with what the method makes of it. The file is one batch."""
    questions: dict[tuple[str, ...], tuple[int, Question]] = {}
    members: dict[tuple[int, Question, bool, bool], list[tuple[dict[str, Any], Trajectory]]] = {}
    rows = []
    for place, record in read_records(path):
        row = fields_of(record)
        if row.get("question_id") is None:
            raise InputError(f"{place}: no question_id")
        question = Question(str(row["question_id"]), "", tuple(sorted(golds_of(row, place))))
        visit = (question.id, str(row.get("question_index")))
        index, first_seen = questions.setdefault(visit, (len(questions), question))
        if question != first_seen:
            raise InputError(f"{place}: question {question.id} had other golden_answers in an earlier row")
        enabled = True if row.get("search_enabled") is None else row["search_enabled"]
        if enabled not in (True, False):
            raise InputError(f"{place}: search_enabled must be true or false, got {enabled!r}")
        spans = _spans(row, place, protocol)
        key = (index, question, bool(enabled), row.get("frozen") is True)
        members.setdefault(key, []).append(
            (record, Trajectory(against_golds(protocol.parse(spans), question.golds), spans))
        )
        rows.append(record)
    if not rows:
        raise InputError(f"{path} holds no rollouts")

    groups = [
        Group(index, question, enabled, tuple(trajectory for _, trajectory in held), frozen=frozen)
        for (index, question, enabled, frozen), held in members.items()
    ]
    signals = checked_signal(method, groups, {**method.initial_state(), "stage": stage}, random.Random(seed))
    for held, group, signal in zip(members.values(), groups, signals, strict=True):
        for (row, _), verdict in zip(held, _verdicts(group, signal), strict=True):
            row.update(verdict)
    return rows


def _spans(row: Mapping[str, Any], place: str, protocol: TagProtocol) -> tuple[Span, ...]:
    """A run's own rows say who wrote what. For any other, the tags decide."""
    response = row.get("response")
    if not isinstance(response, str):
        raise InputError(f"{place}: no response; expected tagged text")
    if row.get("spans") is None:
        return tuple(protocol.split(response))
    try:
        authors = [Author(author) for author, _ in row["spans"]]
        cuts = [0, *itertools.accumulate(int(length) for _, length in row["spans"])]
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: spans must be [author, characters] pairs, or absent") from error
    if cuts[-1] != len(response):
        raise InputError(f"{place}: spans cover {cuts[-1]} characters, but the response has {len(response)}")
    return tuple(Span(author, response[cuts[i] : cuts[i + 1]]) for i, author in enumerate(authors))
