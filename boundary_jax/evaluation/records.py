"""This module converts rollouts to and from JSON rows, which a run saves and `score` reads and writes."""

import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from boundary_jax.data.fields import Fields
from boundary_jax.data.files import reading
from boundary_jax.data.jsonl import read_records
from boundary_jax.errors import InputError
from boundary_jax.protocol import TagProtocol, query_of
from boundary_jax.rewards import dapo
from boundary_jax.rewards.answers import against_golds
from boundary_jax.rewards.method import Choice, Method, Signal, checked_signal, score_groups
from boundary_jax.trajectory import (
    Action,
    Author,
    Ending,
    Group,
    Passage,
    Question,
    Search,
    Span,
    Trajectory,
    variant_name,
)

# A row keeps these fields of a trajectory, since a method may read them.
_KEPT = ("weight_version", "truncated_results", "unknown_tokens", "query_confidence", "greedy")
_NO_ID = -1  # Rows keep how many tokens a span had, and not which.


def rollout_records(groups: Sequence[Group], signals: Sequence[Signal]) -> Iterator[dict[str, Any]]:
    for group, signal in zip(groups, signals, strict=True):
        rewards = _reward_fields(group, signal)
        for rollout, trajectory in enumerate(group.trajectories):
            yield {
                "question_id": group.question.id,
                "question_index": group.index,
                "question": group.question.text,
                "golden_answers": group.question.golds,
                "benchmark": group.question.source,
                "supporting_titles": group.question.supporting_titles,
                "unanswerable": not group.question.golds,
                "search_enabled": group.search_enabled,
                "variant": group.variant,
                "frozen": group.frozen,
                "response": trajectory.text,
                "spans": [[span.author, len(span.text)] for span in trajectory.spans],
                "tokens": len(trajectory.response),
                "ending": trajectory.ending,
                **{name: getattr(trajectory, name) for name in _KEPT},
                "span_tokens": [len(span.tokens) for span in trajectory.spans],
                "passage_lengths": [
                    [[len(passage.title), len(passage.text)] for passage in span.search.passages]
                    for span in trajectory.spans
                    if span.search
                ],
                **rewards[rollout],
                **({"turn_scores": trajectory.score.turns} if trajectory.score and trajectory.score.turns else {}),
                **_decision_records(trajectory, [choice for choice in signal.choices if choice.rollout == rollout]),
            }


def _decision_records(trajectory: Trajectory, choices: Sequence[Choice]) -> dict[str, Any]:
    """Returns each decision's draft, the critic's estimates and, in training, the returns of its branches."""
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


def _reward_fields(group: Group, signal: Signal) -> list[dict[str, Any]]:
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


def score_file(
    path: str | Path, method: Method, protocol: TagProtocol, stage: int, seed: int, overlong: tuple[int, float] = (0, 0)
) -> list[dict[str, Any]]:
    """Returns the file's rows in their order, each with what the method makes of it. The file is one batch.

    `overlong` holds the token limit and the buffer's fraction of it, for DAPO's overlong penalty.
    """
    questions: dict[tuple[str, ...], tuple[int, Question]] = {}
    members: dict[tuple[int, Question, str, bool], list[tuple[dict[str, Any], Trajectory]]] = {}
    rows = []
    for where, record in read_records(path):
        row = {key.strip().lower(): value for key, value in record.items()}
        if row.get("question_id") is None:
            raise InputError(f"{where}: no question_id")
        asked = _question(row, where)
        index, question = questions.setdefault((asked.id, str(row.get("question_index"))), (len(questions), asked))
        if sorted(asked.golds) != sorted(question.golds):
            raise InputError(f"{where}: question {question.id} had other golden_answers in an earlier row")
        enabled = True if row.get("search_enabled") is None else row["search_enabled"]
        if enabled not in (True, False):
            raise InputError(f"{where}: search_enabled must be true or false, got {enabled!r}")
        variant = str(row["variant"]) if enabled and row.get("variant") else variant_name(bool(enabled))
        key = (index, question, variant, row.get("frozen") is True)
        members.setdefault(key, []).append((record, _trajectory(row, where, protocol, question)))
        rows.append(record)
    if not rows:
        raise InputError(f"{path} holds no rollouts")

    groups = [
        Group(index, question, variant, tuple(trajectory for _, trajectory in held), frozen=frozen)
        for (index, question, variant, frozen), held in members.items()
    ]
    groups = score_groups(method, groups)
    signals = checked_signal(method, groups, {**method.initial_state(), "stage": stage}, random.Random(seed))
    if overlong[1]:
        signals = [dapo.penalize_length(*pair, *overlong) for pair in zip(groups, signals, strict=True)]
    for held, group, signal in zip(members.values(), groups, signals, strict=True):
        for (row, _), fields in zip(held, _reward_fields(group, signal), strict=True):
            row.update(fields)
    return rows


def _question(row: Mapping[str, Any], where: str) -> Question:
    text, source = (row[key] if isinstance(row.get(key), str) else "" for key in ("question", "benchmark"))
    titles = row["supporting_titles"] if isinstance(row.get("supporting_titles"), list) else []
    with reading(where):
        return Question(str(row["question_id"]), text, Fields(row, where, {}).golds(), source, tuple(map(str, titles)))


def _trajectory(row: Mapping[str, Any], where: str, protocol: TagProtocol, question: Question) -> Trajectory:
    """Rebuilds a rollout. A run's own row restores all that a method saw, except token ids, log-probs and decisions."""
    spans = _spans(row, where, protocol)
    trajectory = Trajectory(against_golds(protocol.parse(spans), question.golds))
    own = row if row.get("spans") is not None else {}
    try:
        spans = tuple(_with_searches(spans, own.get("passage_lengths")))
        if counts := own.get("span_tokens"):
            spans = tuple(replace(span, tokens=(_NO_ID,) * n) for span, n in zip(spans, counts, strict=True))
        ending = Ending(own["ending"]) if own.get("ending") else None
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"{where}: its ending, span_tokens or passage_lengths do not fit its spans") from error
    return replace(trajectory, spans=spans, ending=ending, **{name: own[name] for name in _KEPT if name in own})


def _with_searches(spans: Sequence[Span], lengths: list[list[list[int]]] | None) -> Iterator[Span]:
    """Yields the spans, and gives each result block back its passages, and its query from the turn before."""
    turn, number = "", 0
    for span in spans:
        if span.author is Author.SEARCH:
            body = re.sub(r"^\s*<\w+>\n?|\n?</\w+>\s*$", "", span.text)
            passages = _guess_passages(body) if lengths is None else _cut_passages(body, lengths[number])
            span, number = replace(span, search=Search(query_of(turn) or "", tuple(passages))), number + 1
        turn = turn + span.text if span.author is Author.POLICY else ""
        yield span


def _cut_passages(body: str, lengths: Sequence[Sequence[int]]) -> Iterator[Passage]:
    for rank, (title, text) in enumerate(lengths, start=1):
        body = body.removeprefix(f"[{rank}] ")
        start = title and title + len(": ")
        yield Passage(body[:title], body[start : start + text])
        body = body[start + text + 1 :]


def _guess_passages(body: str) -> Iterator[Passage]:
    """Parses passages from text alone. A title ends at the first colon, and a block with no ranks is one passage."""
    unranked, *ranked = re.split(r"(?m)^\[\d+\] ", body)
    if unranked.strip() not in ("", "No results."):
        yield Passage("", unranked.strip())
    for entry in map(str.strip, ranked):
        title, colon, text = entry.partition(": ")
        yield Passage(title, text) if colon else Passage("", entry)


def _spans(row: Mapping[str, Any], where: str, protocol: TagProtocol) -> tuple[Span, ...]:
    """Returns a response's spans. A run's own rows say who wrote what, and for any other the tags decide."""
    response = row.get("response")
    if not isinstance(response, str):
        raise InputError(f"{where}: no response; expected tagged text")
    if row.get("spans") is None:
        return tuple(protocol.split(response))
    try:
        authors = [Author(author) for author, _ in row["spans"]]
        cuts = [0, *itertools.accumulate(int(length) for _, length in row["spans"])]
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: spans must be [author, characters] pairs, or absent") from error
    if cuts[-1] != len(response):
        raise InputError(f"{where}: spans cover {cuts[-1]} characters, but the response has {len(response)}")
    return tuple(Span(author, response[cuts[i] : cuts[i + 1]]) for i, author in enumerate(authors))
