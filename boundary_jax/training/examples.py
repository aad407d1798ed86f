"""This module turns a method's signals into weighted examples, with one list for each update."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from boundary_jax.errors import InputError
from boundary_jax.rewards.method import Signal, Target
from boundary_jax.training.packing import Example, example_of
from boundary_jax.training.settings import LossSettings
from boundary_jax.trajectory import SEARCH, Action, Author, Group, Question, Span, Tokens, Trajectory, variant_name

PromptOf = Callable[[Question, str], Tokens]
Part = Sequence[tuple[Group, Signal]]


def minibatches(
    groups: Sequence[Group],
    signals: Sequence[Signal],
    questions_per_update: int,
    loss: LossSettings,
    prompt_of: PromptOf,
    seed: str = "",
) -> list[list[Example]]:
    """Splits the batch by question and fixes every loss denominator, and only then drops what has no gradient."""
    parts: dict[int, list[tuple[Group, Signal]]] = {}
    for group, signal in zip(groups, signals, strict=True):
        parts.setdefault(group.index // questions_per_update, []).append((group, signal))
    batches, rng = [], random.Random(seed)
    for _, part in sorted(parts.items()):
        examples = _rl_examples(part, loss, rng) + _target_examples(part, loss, prompt_of)
        examples += _choice_examples(part, loss)
        if not examples:  # One rollout with no weight still measures the gap to the sampler's log-probs.
            group = part[0][0]
            probe = group.trajectories[0]
            examples = [example_of(probe.prompt, probe.spans, sampled=not group.frozen)]
        batches.append(examples)
    return batches


def _rl_examples(part: Part, loss: LossSettings, rng: random.Random) -> list[Example]:
    rollouts = [pair for group, signal in part if signal.reinforce for pair in _span_advantages(group, signal)]
    tokens = sum(len(trajectory.spans[index].tokens) for trajectory, advantages in rollouts for index in advantages)
    examples = []
    for number, (trajectory, advantages) in enumerate(rollouts, start=1):
        sizes = {index: len(trajectory.spans[index].tokens) for index in advantages}
        denominator = tokens if loss.aggregation == "token" else len(rollouts) * sum(sizes.values())
        # Dividing by the chance of being kept leaves the expected gradient as it was.
        needed = any(advantages.values()) or loss.entropy_advantage
        chance = 1 if needed else loss.flat_share if loss.kl or loss.entropy else 0
        if rng.random() < chance:
            spans = [replace(span, forced=index not in advantages) for index, span in enumerate(trajectory.spans)]
            advantage = np.repeat(list(advantages.values()), list(sizes.values()))
            example = example_of(trajectory.prompt, spans)
            weight = 1 / denominator / chance
            examples.append(replace(example, advantage=advantage, rl_weight=weight, sequence_id=number))
    return examples


def _span_advantages(group: Group, signal: Signal) -> Iterator[tuple[Trajectory, dict[int, float]]]:
    """Yields each branch with the advantages of its spans, by their indexes. A shared span goes to its first branch.

    Unless the signal has advantages by span, a span takes the mean advantage of the rollouts that share it.
    """
    branches = [
        (branch, advantage)
        for trajectory, advantage in zip(group.trajectories, signal.advantages or (), strict=True)
        for branch in trajectory.branches
        if not trajectory.greedy
    ]
    shared: dict[Span, list[float]] = defaultdict(list)
    for branch, advantage in branches:
        for span in branch.spans:
            if span.origin:
                shared[span].append(advantage)
    for branch, advantage in branches:
        advantages = {}
        for index, span in enumerate(branch.spans):
            if values := shared.pop(span, None) if span.origin else span.sampled and [advantage]:
                given = signal.span_advantages
                advantages[index] = fmean(values) if given is None else given.get(span, 0.0)
        if advantages:
            yield branch, advantages


def _target_examples(part: Part, loss: LossSettings, prompt_of: PromptOf) -> list[Example]:
    """Under DPO a target needs a rejected rollout, with the opposite weight. Sequence ids count down from 0."""
    searched = {(group.index, group.frozen): group for group, _ in part if group.variant == SEARCH}
    targets = [(g, t) for g, signal in part for t in signal.targets if t.rejected is not None or not loss.dpo_beta]
    examples = []
    for number, (group, target) in enumerate(targets):
        members = [(group, target)]
        if loss.dpo_beta and target.rejected is not None:
            members.append((searched[group.index, group.frozen], Target(target.rejected, -target.weight, SEARCH)))
        for owner, member in members:
            example = _example_under(owner, member, prompt_of)
            weight = member.weight / len(targets) / example.loss_tokens
            examples.append(replace(example, supervised_weight=weight, sequence_id=-number))
    return examples


def _example_under(group: Group, target: Target, prompt_of: PromptOf) -> Example:
    trajectory, variant = group.trajectories[target.rollout], variant_name(target.variant)
    prompt = trajectory.prompt if variant == group.variant else prompt_of(group.question, variant)
    return example_of(prompt, trajectory.spans, sampled=variant == group.variant and not group.frozen)


def _choice_examples(part: Part, loss: LossSettings) -> list[Example]:
    """Each choice adds a cross-entropy at its fork. Where abstaining was best, the policy learns not to answer."""
    choices = [(group.trajectories[choice.rollout], choice) for group, signal in part for choice in signal.choices]
    if choices and loss.dpo_beta:
        raise InputError("loss.dpo_beta needs pairs of rollouts, and this method teaches single decisions")
    examples = []
    for trajectory, choice in choices:
        decision = trajectory.decisions[choice.decision]
        if choice.weight and decision.fork:
            context = (*trajectory.prompt, *(t for span in decision.spans for t in span.tokens), *decision.fork.lead)
            token = Span(
                Author.POLICY, "", (decision.fork.answer if choice.action is Action.ANSWER else decision.fork.search,)
            )
            example = example_of(context, [token], sampled=False)
            examples.append(replace(example, supervised_weight=choice.weight / len(choices)))
    return examples
