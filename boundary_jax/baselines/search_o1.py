"""In Search-o1 (arXiv 2501.05366), a second call of the model reads each search's passages, and passes on a summary."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from boundary_jax.protocol import last_block
from boundary_jax.rewards.baselines import EmGrpo
from boundary_jax.rewards.method import State
from boundary_jax.rollout.episode import Coroutine, Episode, Player
from boundary_jax.rollout.episode import State as RolloutState
from boundary_jax.trajectory import SEARCH, Passage, Span, Trajectory

HEADING = "Useful:"
_READER = (
    "The user's JSON holds somebody's reasoning so far, their search query, and what it found. "
    f"Write {HEADING} and then, briefly, what in the passages helps with the query. If nothing does, say only that."
    "\n---\n{question}"
)
_REPEATED = "That query was made already. Use its result."
_LAST_LINES = 4


def shortened(reasoning: str) -> str:
    """Keeps the first line, the last four, and those with a tag. Each gap becomes an ellipsis."""
    lines, kept = [line for line in reasoning.splitlines() if line.strip()], list[str]()
    for number, line in enumerate(lines):
        if number == 0 or number >= len(lines) - _LAST_LINES or "search>" in line or "result>" in line:
            kept.append(line)
        elif kept[-1] != "...":
            kept.append("...")
    return "\n".join(kept)


def summary_in(reply: str) -> str:
    """Returns what follows the last heading, on one line. With no heading, nothing was found."""
    _, heading, summary = reply.rpartition(HEADING)
    return " ".join(summary.split()) if heading else ""


@dataclass(frozen=True, kw_only=True)
class SearchO1(EmGrpo):
    # A small model cannot follow the reader's prompt. It reads in its own tags, and its next thought is the summary.
    reads_in_tags: bool = False

    def prompts(self) -> Mapping[str, str]:
        return {} if self.reads_in_tags else {"reader": _READER}

    def player(self, state: State, training: bool = False) -> Player:
        return self._play

    def _play(self, episode: Episode) -> Coroutine[Trajectory]:
        state, readings = episode.start(), list[Trajectory]()
        while not (state := (yield from episode.write_turn(state))).ending:
            if not (query := state.query):
                state = yield from episode.search(state)
            elif query in [span.search.query for span in state.spans if span.search]:
                state = episode.reply(state, episode.env.tool_result(_REPEATED))
            else:
                found = episode.env.result((yield query), query)
                summary, reading = yield from self._read(episode, state, found)
                readings.append(reading)
                state = episode.reply(state, episode.env.result([Passage("", summary)] if summary else [], query))
        return replace(episode.trajectory(state), asides=tuple(readings))

    def _read(self, episode: Episode, state: RolloutState, found: Span) -> Coroutine[tuple[str, Trajectory]]:
        if self.reads_in_tags:
            reader = episode.aside(SEARCH, number=state.turn)
            read = yield from reader.think(reader.reply(reader.force(reader.start(), state.turn_text), found))
            return (last_block(read.turn_text, "think") or "").strip(), reader.trajectory(read)
        reasoning = shortened("".join(span.text for span in state.spans))
        material = json.dumps({"reasoning": reasoning, "query": state.query, "found": found.text}, ensure_ascii=False)
        reader = replace(episode, env=replace(episode.env, max_searches=0)).aside("reader", material, state.turn)
        reading = yield from reader.play()
        return summary_in(reading.text), reading
