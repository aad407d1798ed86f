"""HiPRAG (arXiv 2510.07794) adds to a right answer a bonus for the share of its steps that were needed and sound."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from boundary_jax.errors import InputError
from boundary_jax.evaluation.judge import Judge, prompt
from boundary_jax.protocol import first_block
from boundary_jax.rewards.answers import cover_match, credit, holds_answer
from boundary_jax.rewards.method import Method, Scorer, State
from boundary_jax.rollout.episode import Coroutine, Episode, Player
from boundary_jax.rules import Share
from boundary_jax.trajectory import NO_SEARCH, Outcome, Question, Score, Trajectory

_SAME = "Does the reply say the same as the conclusion?"
_SOUND = "Is this reasoning both true and logically sound?"


class _Step(NamedTuple):
    prompt: str  # This is for the judge, whose unreadable verdict leaves the step good. An empty one counts as yes.
    bad_if: bool


_GOOD, _BAD = _Step("", bad_if=False), _Step("", bad_if=True)


@dataclass(frozen=True, kw_only=True)
class Hiprag(Method):
    group_size: int = 5
    format_weight: Share = 0.2
    bonus: float = 0.4
    judge_url: str | None = None  # With no judge, a search is bad if its passages hold the policy's own answer.
    judge_model: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.judge_url) != bool(self.judge_model):
            raise InputError("a judge needs both method.judge_url and method.judge_model")

    def correctness(self, outcome: Outcome, golds: Sequence[str]) -> float:
        return (1 - self.format_weight) * credit(cover_match, outcome, golds) + self.format_weight * outcome.valid

    def player(self, state: State, training: bool = False) -> Player | None:
        return self._play if training else None

    def _play(self, episode: Episode) -> Coroutine[Trajectory]:
        """After a rollout that can earn the bonus, the policy answers each of its queries from memory."""
        rollout, replies = (yield from episode.play()), []
        if self._is_perfect(episode.task.question, rollout):
            for number, search in enumerate(rollout.searches):
                replies.append((yield from episode.aside(NO_SEARCH, search.query, number).play()))
        return replace(rollout, asides=tuple(replies))

    def scorer(self) -> Scorer:
        def score(pairs: Sequence[tuple[Question, Trajectory]]) -> list[Score]:
            steps = [list(self._steps(t)) if self._is_perfect(question, t) else [] for question, t in pairs]
            asked = [step.prompt for own in steps for step in own if step.prompt]
            judged = Judge(self.judge_url, self.judge_model or "").verdicts(asked) if self.judge_url else []
            verdicts = dict(zip(asked, judged, strict=True)) | {"": True}
            shares = [fmean(verdicts[step.prompt] is not step.bad_if for step in own) if own else 0 for own in steps]
            return [
                Score(self.correctness(rollout.outcome, question.golds) + self.bonus * share)
                for (question, rollout), share in zip(pairs, shares, strict=True)
            ]

        return score

    def _is_perfect(self, question: Question, rollout: Trajectory) -> bool:
        return rollout.outcome.valid and credit(cover_match, rollout.outcome, question.golds) == 1

    def _steps(self, rollout: Trajectory) -> Iterator[_Step]:
        """A step is a search with the thought that follows it, or else the whole of a rollout with no search."""
        thoughts = [first_block(turn.text, "think") or "" for turn in rollout.turns]
        if not rollout.searches:
            yield _Step(prompt(_SOUND, reasoning=" ".join(thoughts)), bad_if=False) if self.judge_url else _GOOD
        replies = iter(rollout.asides)
        for turn, conclusion in zip(rollout.turns, thoughts[1:], strict=False):
            if not (turn.search and turn.search.query):
                continue
            if not (reply := next(replies, None)) or reply.outcome.abstained or not (own := reply.outcome.answer):
                yield _GOOD
            elif self.judge_url:
                yield _Step(prompt(_SAME, query=turn.search.query, reply=own, conclusion=conclusion), bad_if=True)
            else:
                yield _BAD if any(holds_answer(f"{p.title} {p.text}", own) for p in turn.search.passages) else _GOOD
