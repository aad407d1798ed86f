"""This project's own method teaches to answer from memory, to search no more than is needed, or else to abstain."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from boundary_jax.rewards.akbe import choose_target
from boundary_jax.rewards.bapo import Bapo
from boundary_jax.rewards.method import Draw, Signal, State, Target, draw_both, history_key, pair_up
from boundary_jax.rewards.probing import Tally, chance_known
from boundary_jax.rewards.saas import Label, explain_need, penalize_searches
from boundary_jax.rules import Count, PositiveShare, Range, Share
from boundary_jax.trajectory import NO_SEARCH, SEARCH, Group, Question


@dataclass(frozen=True, kw_only=True)
class Joint(Bapo):
    """BAPO's bonus, SAAS's penalty and AKBE's targets all come from one group with search and one probe without."""

    no_search_size: Count = 8  # A full probe has this many rollouts.
    probe_size: Count = 2  # A probe grows by this many rollouts at a time.
    known_share: PositiveShare = 0.75  # An answer is known if this fraction of a full probe is right.
    # Probing stops once the full probe's label is this unlikely to differ.
    doubt: Annotated[float, Range("in [0, 0.5]", lambda x: 0 <= x <= 0.5)] = 0.05
    memory: Share = 0.5  # This fraction of a question's history lasts from one visit to the next.
    search_cost: float = 0.05
    aux_weight: float = 0.05
    swap_prompt: bool = True  # If true, no-search targets are trained under the prompt that is used in deployment.

    def initial_state(self) -> State:
        return {**super().initial_state(), "probes": {}}

    def request(self, questions: Sequence[Question], groups: Sequence[Group], state: State) -> list[Draw]:
        if not groups:
            return draw_both(questions, self.group_size, min(self.probe_size, self.no_search_size))
        pairs = pair_up(groups).values()
        unsolved = [group for group, probe in pairs if max(self.scores(probe)) <= 0]
        return (super().request(questions, unsolved, state) if unsolved else []) + [
            Draw(probe.index, NO_SEARCH, min(self.probe_size, left))
            for _, probe in pairs
            if (left := self.no_search_size - len(probe.trajectories)) > 0
            and (self.doubt == 0 or self.doubt < self._chance_known(probe, state) < 1 - self.doubt)
        ]

    def signal(self, groups: Sequence[Group], state: State, rng: random.Random) -> list[Signal]:
        pairs, signals = pair_up(groups).values(), {}
        bonuses = super().signal([group for group, _ in pairs], state, rng)
        for (group, probe), signal in zip(pairs, bonuses, strict=True):
            signals[group.index] = self._combine(group, probe, signal, state, rng)
        return [signals[group.index][not group.search_enabled] for group in groups]

    def _combine(
        self, group: Group, probe: Group, signal: Signal, state: State, rng: random.Random
    ) -> tuple[Signal, Signal]:
        """Returns the signals of a question's two groups, given BAPO's for the one with search."""
        scores, recalled = self.scores(group), self.scores(probe)
        if max(recalled) > 0:
            signal = Signal(scores, reason="No IDK bonus: the probe found the answer.").shaped("idk_bonus", scores)
        searches = [outcome.searches for outcome in group.outcomes]
        label, needed, targets = Label.UNDETERMINED, None, []
        if 1 in recalled and self._chance_known(probe, state) > 0.5:
            label, needed = Label.NO_SEARCH, 0
            variant = SEARCH if self.swap_prompt else NO_SEARCH
            targets = [Target(choose_target(probe, recalled, False, rng), self.aux_weight, variant)]
        # The probe does not know the answer, so being right with no search was luck, and sets no standard.
        elif earned := [count for score, count in zip(scores, searches, strict=True) if score == 1 and count]:
            label, needed = Label.NEED_SEARCH, min(earned)
        cost = self.search_cost if state["stage"] == 2 else 0.0
        reason = f"{signal.reason} {explain_need(needed, cost)}"
        signal = replace(penalize_searches(group, signal, needed, cost), label=label, reason=reason)
        return signal, Signal(recalled, label, False, targets, reason)

    def remember(self, state: State, groups: Sequence[Group]) -> State:
        probes = dict(state["probes"])
        for _, probe in pair_up(groups).values():
            counts = zip(self._earlier(probe, state), self._seen(probe), strict=True)
            probes[history_key(probe.question)] = [self.memory * (old + new) for old, new in counts]
        return {**state, "probes": probes}

    def _chance_known(self, probe: Group, state: State) -> float:
        return chance_known(self._seen(probe), self._earlier(probe, state), self.no_search_size, self.known_share)

    def _seen(self, probe: Group) -> Tally:
        right = self.scores(probe).count(1)
        return Tally(right, len(probe.trajectories) - right)

    def _earlier(self, probe: Group, state: State) -> Tally:
        return Tally(*state["probes"].get(history_key(probe.question), ()))
