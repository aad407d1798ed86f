"""boundary-jax ask (--workdir=DIR | --config=EXPORT) "QUESTION" ["QUESTION" ...]

Shows a trained agent's thoughts, searches and results, then its answer, confidence and sources. Decoding is greedy."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from absl import flags

from boundary_jax.analysis.terminal import printable
from boundary_jax.cli.arguments import (
    define_config_flag,
    define_dial_flags,
    define_run_flags,
    dials_of,
    named_run,
    parse_settings,
)

if TYPE_CHECKING:
    from boundary_jax.api import Answer


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    define_config_flag(values)
    define_dial_flags(values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    texts: list[str] = []
    settings = parse_settings(values, arguments, texts)
    if not texts or not all(text.strip() for text in texts):
        raise flags.Error('pass a question, in quotes: ask --workdir=DIR "Who wrote Frankenstein?"')
    rollout = replace(settings.rollout, concurrency=min(settings.rollout.concurrency, len(texts)))

    from boundary_jax.api import open_agent

    asked = open_agent(replace(settings, rollout=rollout), named_run(values), values.step, **dials_of(values))
    for answer in asked.ask_all(texts):
        print(printable(answer.question), *(f"  {printable(span.text)}" for span in answer.trajectory.spans), sep="\n")
        print(*map(printable, (_summary(answer), *_grounds(answer, asked.dials.calibration is not None))), sep="\n")
        if unknown := asked.agent.env.tokenizer.unknown_words(answer.question):
            print(printable(f"This model has no token for {', '.join(unknown)}, so it did not read it all."))


def _summary(answer: Answer) -> str:
    searches = f"{len(answer.searches)} search{'es' * (len(answer.searches) != 1)}"
    if answer.abstained:
        return f"Abstained, after {searches}."
    if answer.text is None:
        return f"No answer, after {searches}. The rollout's ending was: {answer.trajectory.ending}."
    return f"Answer, after {searches}: {answer.text}"


def _grounds(answer: Answer, calibrated: bool) -> Iterator[str]:
    if answer.confidence is not None:
        about = "" if answer.text else " in its last draft"
        yield f"Confidence{about}: {answer.confidence:.1%}{'' if calibrated else ', not calibrated'}."
    for cited in answer.citations:
        where = filter(None, (cited.title, cited.source, cited.page and f"page {cited.page}"))
        yield f'Source: {", ".join(map(str, where)) or "a passage"}: "{cited.quote}"'
    if answer.from_memory:
        yield "It is from memory: no passage that was read supports it."
