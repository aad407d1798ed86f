"""Here a rollout stops after each thought, drafts an answer, and lets a decider choose what to do with it.

    thought -+- <answer> draft </answer>
             +- <answer> I DON'T KNOW </answer>
             +- <search> query </search> result, thought -+- ...

All three branches continue one state, so the engine computes their prefix once.
"""

import itertools
import random
from dataclasses import replace

from boundary_jax.engines.engine import Completion, Sampling
from boundary_jax.errors import InputError
from boundary_jax.rollout.episode import FORK, QUERY, Coroutine, Episode, State
from boundary_jax.trajectory import Action, Author, Decider, Decision, Ending, Fork, Span, Trajectory


def play_deciding(episode: Episode, decider: Decider) -> Coroutine[Trajectory]:
    """Returns the rollout that the decider chose. Its `decisions` go on along any search that was only explored."""
    episode = replace(episode, sampling=_at_temperature(episode.sampling, decider.temperature))
    task, state = episode.task, episode.start()
    rng, decisions, chosen = random.Random(repr(task.seed)), list[Decision](), None
    while True:
        state = yield from episode.think(state)
        drafted = decision = yield from _draft(episode, state)
        if drafted.fork and task.may_search:
            decision = decider.decide(task.question, decisions, drafted)
        searching: State | None = None
        if rng.random() < decision.search_chance:
            searching = yield from episode.write_turn(episode.force(state, episode.search_opening), QUERY)
            if searching.query in [search.query for search in drafted.draft.searches]:
                # It would only find the same passages again.
                unable = replace(drafted, may_search=False, repeated_query=searching.spans[-1])
                searching, decision = None, decider.decide(task.question, decisions, unable)
        if chosen is None and decision.action is not Action.SEARCH:
            chosen = decision.draft if decision.action is Action.ANSWER else _abstention(episode, state)
        decisions.append(decision)
        if searching is None:
            assert chosen, "a decider that chooses to search must give that search a chance of 1"
            return replace(chosen, decisions=tuple(decisions))
        state = yield from episode.search(searching)


def _at_temperature(sampling: Sampling, temperature: float | None) -> Sampling:
    """Returns a sampling that draws the same tokens, and gives their log-probs at `temperature`."""
    if temperature is None:
        return sampling
    if sampling.temperature not in (0, temperature) or sampling.repetition_penalty != 1:
        raise InputError(
            "this agent judges a draft by its probability, so it must decode greedily or at the temperature "
            f"of its training, {temperature:g}, and with no repetition penalty"
        )
    return sampling if sampling.temperature else Sampling(temperature, top_k=1)


def _draft(episode: Episode, state: State) -> Coroutine[Decision]:
    """Plays the branch that answers. A rollout that broke off leaves nothing to decide, and has no fork."""
    if (answering := episode.force(state, episode.answer_opening)).ending:
        return Decision(state.spans, episode.trajectory(answering))
    fork = yield from _fork(episode, state)
    draft = yield from episode.answer(state)
    return Decision(state.spans, draft, fork, may_search=state.turn < episode.env.max_searches)


def _fork(episode: Episode, state: State) -> Coroutine[Fork]:
    """Reads the policy's own preference at the token where its answer and its search diverge."""
    answer, search = (episode.encode(state, opening) for opening in (episode.answer_opening, episode.search_opening))
    lead = tuple(
        token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(answer, search, strict=False))
    )
    options = answer[len(lead)], search[len(lead)]
    request = episode.request(state, FORK, stop=())
    completion: Completion = yield replace(request, tokens=request.tokens + lead, max_new_tokens=1, watch=options)
    return Fork(lead, *options, completion.watched[0] - completion.watched[1], episode.sampling.temperature or 1.0)


def _abstention(episode: Episode, state: State) -> Trajectory:
    """Returns the branch that abstains. Nothing follows it or is trained on it, so it may pass the token limits."""
    text = episode.env.protocol.write_answer(episode.env.protocol.abstention)
    span = Span(Author.POLICY, text, episode.encode(state, text), forced=True)
    return episode.trajectory(replace(state.extended(span), ending=Ending.ANSWER))
