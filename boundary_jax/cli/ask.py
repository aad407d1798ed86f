"""boundary-jax ask (--workdir=DIR | --config=EXPORT) "QUESTION" ["QUESTION" ...]

Shows a trained agent's thoughts, searches and results, then its answer or abstention. Decoding is greedy."""

from dataclasses import replace
from typing import TYPE_CHECKING

from absl import flags

from boundary_jax.cli.arguments import define_config_flag, define_run_flags, named_run, parse_settings

if TYPE_CHECKING:
    from boundary_jax.api import Answer


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    define_config_flag(values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    texts: list[str] = []
    settings = parse_settings(values, arguments, texts)
    if not texts or not all(text.strip() for text in texts):
        raise flags.Error('pass a question, in quotes: ask --workdir=DIR "Who wrote Frankenstein?"')
    rollout = replace(settings.rollout, concurrency=min(settings.rollout.concurrency, len(texts)))

    from boundary_jax.analysis.tables import printable
    from boundary_jax.api import SearchAgent
    from boundary_jax.runs.policy import load_agent

    asked = SearchAgent(*load_agent(replace(settings, rollout=rollout), named_run(values), values.step))
    for answer in asked.ask_all(texts):
        print(printable(answer.question), *(f"  {printable(span.text)}" for span in answer.trajectory.spans), sep="\n")
        print(printable(_summary(answer)))
        if unknown := asked.agent.env.tokenizer.unknown_words(answer.question):
            print(printable(f"This model has no token for {', '.join(unknown)}, so it did not read it all."))


def _summary(answer: Answer) -> str:
    searches = f"{len(answer.searches)} search{'es' * (len(answer.searches) != 1)}"
    if answer.abstained:
        return f"Abstained, after {searches}."
    if answer.text is None:
        return f"No answer, after {searches}. The rollout's ending was: {answer.trajectory.ending}."
    return f"Answer, after {searches}: {answer.text}"
