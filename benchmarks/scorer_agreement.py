"""How often the rule of rewards and metrics disagrees with the benchmarks' official scorer, on real answers.

    python benchmarks/scorer_agreement.py QUESTIONS...

Each gold is scored as an answer against itself, and against the other golds of its question, which people wrote as
other ways to give the same answer.
"""

import sys

from tabulate import tabulate

from boundary_jax.data.questions import read_questions
from boundary_jax.rewards import answers, official


def main(sources: list[str]) -> None:
    golds = [question.golds for source in sources for question in read_questions(source)]
    cases = {
        "itself": [(gold, [gold]) for own in golds for gold in own],
        "the other golds": [(gold, [g for g in own if g != gold]) for own in golds if len(own) > 1 for gold in own],
    }
    rows = []
    for against, pairs in cases.items():
        for name in ("exact_match", "f1"):
            gaps = [getattr(answers, name)(*pair) - getattr(official, name)(*pair) for pair in pairs]
            higher, lower = sum(gap > 1e-9 for gap in gaps), sum(gap < -1e-9 for gap in gaps)
            rows.append([against, name, len(pairs), higher, lower, sum(gaps) / len(gaps)])
    print(f"{len(golds):,} questions")
    print(tabulate(rows, ["against", "measure", "answers", "ours higher", "ours lower", "mean gap"], floatfmt="+.4f"))


if __name__ == "__main__":
    main(sys.argv[1:])
