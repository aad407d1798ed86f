"""Trains methods on a pretrained model, tests each run once, and compares them with thresholds on log-probs.

    python benchmarks/boundary.py --train=sciq --test=sciq --corpus=sciq --output=runs/sciq \
      --runs=counterfactual:0,counterfactual:1,grpo:0,grpo:1,bapo:0

The same command resumes, and the tables cover every finished run in the folder, so several processes can share the
work. Scores are greedy means over the seeds, with 95% bootstrap intervals over questions. Differences are paired.
"""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags, logging

import boundary_jax
from boundary_jax.api import Answer, SearchAgent
from boundary_jax.config import load_config
from boundary_jax.data.jsonl import read_records, write_records
from boundary_jax.data.questions import read_questions, split_questions
from boundary_jax.evaluation.dials import Dials
from boundary_jax.protocol import first_block
from boundary_jax.rewards.answers import exact_match
from boundary_jax.runs.allocator import keep_freed_memory
from boundary_jax.trajectory import Action, Decision, Question, Span

from agents import train_once
from intervals import RESAMPLES, cell, metrics, print_scores, read_answers, table

TRAIN = flags.DEFINE_string("train", None, "A source of training questions.", required=True)
TEST = flags.DEFINE_string("test", None, "A source of test questions.", required=True)
CORPUS = flags.DEFINE_string("corpus", None, "The passages to search.", required=True)
OUTPUT = flags.DEFINE_string("output", None, "The folder for the runs and their answers.", required=True)
RUNS = flags.DEFINE_list("runs", [], "Each is CONFIG:SEED, and is trained as that config's `small` variant.")
OVERRIDES = flags.DEFINE_string("overrides", "{}", "Config fields for every run, as JSON.")
OFF = flags.DEFINE_float(
    "abstention_off", None, "Also test `counterfactual` with no wrong_cost, at this many searches."
)
KIND = flags.DEFINE_string("kind", None, "A key of the test rows' `metadata`, within whose values skipping is checked.")

OURS, OURS_OFF, GRPO, THRESHOLDS = "counterfactual", "counterfactual, abstention off", "grpo", "grpo + thresholds"
COSTS = [n / 200 for n in range(10, 201)]


def answers(agent: SearchAgent, questions: Sequence[Question], asked: Sequence[Answer]) -> list[dict]:
    def thought_logprob(span: Span) -> float:
        """The answer is first written in the thought. The box only copies it, with a probability near 1."""
        texts = (agent.agent.env.tokenizer.decode(span.tokens[:n]) for n in range(1, len(span.tokens) + 1))
        return sum(span.logprobs[: sum(1 for _ in itertools.takewhile(lambda text: "</think" not in text, texts))])

    rows = []
    for question, answer in zip(questions, asked, strict=True):
        turns = [span for span in answer.trajectory.spans if span.sampled]
        rows.append(
            {
                "id": question.id,
                "right": exact_match(answer.text, question.golds),
                "abstained": answer.abstained,
                "searches": len(answer.searches),
                "recalled": exact_match(first_block(answer.trajectory.text, "think"), question.golds),
                "first_logprob": thought_logprob(turns[0]),
                "last_logprob": thought_logprob(turns[-1]),
                "confidence": answer.confidence,
                "response": answer.trajectory.text,
            }
        )
    return rows


def ask(agent: SearchAgent, questions: Sequence[Question]) -> list[Answer]:
    return agent.ask_all([question.text for question in questions])


def ask_again(agent: SearchAgent, questions: Sequence[Question], asked: Sequence[Answer]) -> list[Answer]:
    """Returns the answers under other costs. Decoding is greedy, so only a changed decision can change one."""

    def changes(question: Question, decisions: Sequence[Decision]) -> bool:
        again = (
            agent.agent.decider.decide(question, decisions[:n], d) if d.fork else d for n, d in enumerate(decisions)
        )
        return any(new.action != old.action for new, old in zip(again, decisions, strict=True))

    changed = [q for q, answer in zip(questions, asked, strict=True) if changes(q, answer.trajectory.decisions)]
    new = dict(zip(changed, ask(agent, changed), strict=True))
    return [new.get(question, answer) for question, answer in zip(questions, asked, strict=True)]


def without_abstention(agent: SearchAgent, search_cost: float) -> SearchAgent:
    decider = replace(agent.agent.decider, critic=agent.agent.decider.critic.priced(0.0, search_cost))
    return SearchAgent(bold := replace(agent.agent, decider=decider), agent.step, Dials(bold))


def lowest_cost(agent: SearchAgent, validation: Sequence[Question], searches: float) -> float:
    """Returns the lowest search cost at which the agent makes at most this many searches a validation question."""
    asked = ask(without_abstention(agent, COSTS[0]), validation)

    def few_enough(cost: float) -> bool:
        decider, made = without_abstention(agent, cost).agent.decider, 0
        for question, answer in zip(validation, asked, strict=True):
            path = answer.trajectory.decisions
            again = (decider.decide(question, path[:n], decision) for n, decision in enumerate(path[:-1]))
            made += len(list(itertools.takewhile(lambda decision: decision.action is Action.SEARCH, again)))
        return made <= searches * len(validation)

    return next(filter(few_enough, COSTS))


def train_and_test(name: str, seed: int, output: Path) -> None:
    if (output / f"{name}.{seed}.test.jsonl").exists():
        return
    # The split is the run's own default.
    train, validation = split_questions([TRAIN.value], [], load_config(f"{name}:small").validation.held_out)
    run, fields = output / f"{name}-{seed}", {"retrieval.corpus": CORPUS.value, "seed": seed}
    train_once(f"{name}:small", run, train, validation, fields | json.loads(OVERRIDES.value))

    agent, test = boundary_jax.load(run), read_questions(TEST.value)
    if name == GRPO:
        write_records(output / f"{name}.{seed}.validation.jsonl", answers(agent, validation, ask(agent, validation)))
    asked = ask(agent, test)
    if name == OURS and OFF.value:
        bold = without_abstention(agent, cost := lowest_cost(agent, validation, OFF.value))
        print(f"With abstention off, seed {seed} takes a search cost of {cost:g}.")
        write_records(output / f"{OURS_OFF}.{seed}.test.jsonl", answers(bold, test, ask_again(bold, test, asked)))
    write_records(output / f"{name}.{seed}.test.jsonl", answers(agent, test, asked))


def skipping(rows: pd.DataFrame, searches: float) -> pd.DataFrame:
    """Answers the surest first drafts from memory, as many as bring the mean down to `searches`. It reads no gold."""
    rows = rows.sort_values("first_logprob", ascending=False, kind="stable")
    skipped = rows.searches[::-1].cumsum()[::-1] > searches * len(rows)
    from_memory = rows.assign(right=rows.recalled, abstained=False, searches=0, last_logprob=rows.first_logprob)
    return pd.concat([from_memory[skipped], rows[~skipped]]).sort_index()


def abstaining(rows: pd.DataFrame, threshold: float) -> pd.DataFrame:
    unsure = rows.last_logprob < threshold
    return rows.assign(right=rows.right * ~unsure, abstained=rows.abstained | unsure)


def with_thresholds(test: pd.DataFrame, validation: pd.DataFrame, searches: float) -> pd.DataFrame:
    """The rival: it searches as much as our run does, and abstains below the threshold that is best on validation."""
    validation = skipping(validation, searches)
    best = max(validation.last_logprob, key=lambda t: metrics([abstaining(validation, t)])["reliability"][0])
    return abstaining(skipping(test, searches), best)


def print_gaps(tests: dict[str, dict[int, pd.DataFrame]]) -> None:
    rows = []
    for ours, other in itertools.product((OURS, OURS_OFF), tests):
        shared = sorted(tests.get(ours, {}).keys() & tests[other].keys())
        if shared and other not in (OURS, OURS_OFF) and (ours == OURS or other == GRPO):
            a, b = (metrics([tests[name][seed] for seed in shared], RESAMPLES) for name in (ours, other))
            gaps = {metric: cell(a[metric] - b[metric], sign="+") for metric in ("accuracy", "reliability")}
            fewer = cell(100 * (1 - a["searches"] / np.maximum(b["searches"], 1e-9)))
            rows.append({"ours": ours, "against": other, "seeds": len(shared), **gaps, "% fewer searches": fewer})
    table(rows)


def print_skipping(seeds: Sequence[pd.DataFrame], kind_of: Callable[[str], str]) -> None:
    """Each kind of question counts by the harmonic mean of its two groups' sizes, so easy kinds explain nothing."""
    rows = pd.concat(seeds).assign(kind=lambda rows: rows.id.map(kind_of), skipped=lambda rows: rows.searches == 0)
    question, rng, found = rows.index.to_numpy(), np.random.default_rng(0), []
    size = len(seeds[0])
    for counts in (np.ones(size), *rng.multinomial(size, np.full(size, 1 / size), RESAMPLES // 4)):
        weighted = rows.assign(n=counts[question], recalled=rows.recalled * counts[question])
        sums = weighted.groupby(["kind", "skipped"])[["n", "recalled"]].sum().query("n > 0").unstack().dropna()
        if sums.n.shape[1] < 2 or sums.empty:
            print("Too few questions were skipped, or too few searched, to compare the two.")
            return
        weight = 1 / (1 / sums.n).sum(axis=1)
        found.append(100 * weight @ (sums.recalled / sums.n) / weight.sum())
    searched, skipped = np.transpose(found)
    cells = {"skipped": cell(skipped), "searched": cell(searched), "difference": cell(skipped - searched, sign="+")}
    table([{"right from memory": f"within a {KIND.value}" if KIND.value else "overall", **cells}])


def main(_: list[str]) -> None:
    keep_freed_memory()
    logging.set_verbosity(logging.WARNING)
    output = Path(OUTPUT.value)
    for name, seed in (run.split(":") for run in RUNS.value):
        train_and_test(name, int(seed), output)

    tests, validations = read_answers(output, "test"), read_answers(output, "validation")
    for seed in sorted(tests.get(OURS, {}).keys() & tests.get(GRPO, {}).keys()):
        rival = with_thresholds(tests[GRPO][seed], validations[GRPO][seed], tests[OURS][seed].searches.mean())
        tests.setdefault(THRESHOLDS, {})[seed] = rival
    print_scores(tests)
    print_gaps(tests)
    if OURS in tests:
        kinds = {row["id"]: row["metadata"][KIND.value] for _, row in read_records(TEST.value)} if KIND.value else {}
        print_skipping(list(tests[OURS].values()), lambda identity: kinds.get(identity, ""))


if __name__ == "__main__":
    app.run(main)
