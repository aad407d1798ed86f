"""This module converts rollouts to and from JSON rows, which a run saves and `score` reads and writes."""

import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from boundary_jax.data.fields import Fields
from boundary_jax.data.files import reading
from boundary_jax.data.jsonl import read_records
from boundary_jax.errors import InputError
from boundary_jax.protocol import NO_RESULTS, PASSAGE_FIELD, PASSAGES, TagProtocol, read_title_line
from boundary_jax.rewards import dapo
from boundary_jax.rewards.answers import against_golds
from boundary_jax.rewards.method import Choice, Method, Signal, checked_signal, score_groups
from boundary_jax.trajectory import (
    Action,
    Author,
    Ending,
    Group,
    Outcome,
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
    recalled = {group.index: group.outcomes[0] for group in groups if not group.search_enabled}
    for held, group, signal in zip(members.values(), groups, signals, strict=True):
        for (row, rollout), fields in zip(held, _reward_fields(group, signal), strict=True):
            row.update(fields, measured=_measured(group, rollout, recalled.get(group.index)))
    return rows


def _measured(group: Group, rollout: Trajectory, recalled: Outcome | None) -> dict[str, Any]:
    """Returns what the metrics need of a row, under `eval`'s names. `recalled` is the question's answer from memory."""
    question = group.question
    return {
        "question_id": question.id,
        "question": question.text,
        "golden_answers": question.golds,
        "benchmark": question.source,
        "supporting_titles": question.supporting_titles,
        "search_enabled": group.search_enabled,
        "searches": list(map(asdict, rollout.searches)),
        "tokens": len(rollout.response),
        **({"own_answer": None if recalled.abstained else recalled.answer} if recalled else {}),
    }


def _question(row: Mapping[str, Any], where: str) -> Question:
    text, source = (row[key] if isinstance(row.get(key), str) else "" for key in ("question", "benchmark"))
    titles = row["supporting_titles"] if isinstance(row.get("supporting_titles"), list) else []
    with reading(where):
        fields = Fields(row, where, {})
        return Question(
            str(row["question_id"]), text, fields.golds(), source, tuple(map(str, titles)), fields.evidence()
        )


def _trajectory(row: Mapping[str, Any], where: str, protocol: TagProtocol, question: Question) -> Trajectory:
    """Rebuilds a rollout. A run's own row restores all that a method saw, except token ids, log-probs and decisions."""
    spans = _spans(row, where, protocol)
    trajectory = Trajectory(against_golds(protocol.parse(spans), question.golds))
    own = row if row.get("spans") is not None else {}
    try:
        spans = tuple(_with_searches(spans, own.get("passage_lengths"), protocol))
        if counts := own.get("span_tokens"):
            spans = tuple(replace(span, tokens=(_NO_ID,) * n) for span, n in zip(spans, counts, strict=True))
        ending = Ending(own["ending"]) if own.get("ending") else None
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"{where}: its ending, span_tokens or passage_lengths do not fit its spans") from error
    return replace(trajectory, spans=spans, ending=ending, **{name: own[name] for name in _KEPT if name in own})


def _with_searches(
    spans: Sequence[Span], lengths: list[list[list[int]]] | None, protocol: TagProtocol
) -> Iterator[Span]:
    """Yields the spans, and gives each result block back its passages, and its query from the turn before."""
    turn, number = "", 0
    opening, _, closing = (re.escape(part.strip()) for part in protocol.result.partition(PASSAGES))
    for span in spans:
        if span.author is Author.SEARCH:
            body = re.sub(rf"^\s*(?:{opening}|<\w+>)\n?|\n?(?:{closing}|</\w+>)\s*$", "", span.text)
            read = _guess_passages(body, protocol) if lengths is None else _cut(body, lengths[number], protocol)
            span, number = replace(span, search=Search(protocol.query_in(turn) or "", tuple(read))), number + 1
        turn = turn + span.text if span.author is Author.POLICY else ""
        yield span


def _read_passage(entry: str, layout: str, title: str, text: str) -> tuple[Passage, int] | None:
    """Reads the passage that `entry` begins with, and says where it ends. `title` and `text` are patterns."""
    fields = {
        "rank": r"\d+",
        "title": f"(?P<title>{title})",
        "title_line": "(?P<line>.*?)",
        "text": f"(?P<text>{text})",
    }
    parts = PASSAGE_FIELD.split(layout)
    pattern = "".join(fields.pop(part, ".*?") if n % 2 else re.escape(part) for n, part in enumerate(parts))
    if not (found := re.match(rf"{pattern}(?:\n|\Z)", entry, re.DOTALL)):
        return None
    named = found.groupdict()
    return Passage(named.get("title") or read_title_line(named.get("line", "")), named["text"]), found.end()


def _cut(body: str, lengths: Sequence[Sequence[int]], protocol: TagProtocol) -> Iterator[Passage]:
    for title, text in lengths:
        if not (read := _read_passage(body, protocol.passage_layout(title > 0), f".{{{title:d}}}", f".{{{text:d}}}")):
            yield from _guess_passages(body, protocol)  # The rows were written under another layout.
            return
        yield read[0]
        body = body[read[1] :]


def _guess_passages(body: str, protocol: TagProtocol) -> Iterator[Passage]:
    """Parses passages from text alone. A title ends as soon as it can, and a block with no ranks is one passage."""
    before, ranked, after = protocol.passage_layout(titled=True).partition("{rank}")
    rank = rf"{re.escape(before)}\d+{re.escape(PASSAGE_FIELD.split(after)[0])}" if ranked else "(?!)"
    for entry in map(str.strip, re.split(rf"(?m)^(?={rank})", body)):
        if entry not in ("", NO_RESULTS):
            layouts = protocol.passage_layout(titled=True), protocol.passage_layout(titled=False), "{text}"
            yield next(filter(None, (_read_passage(entry, layout, ".*?", ".*") for layout in layouts)))[0]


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
