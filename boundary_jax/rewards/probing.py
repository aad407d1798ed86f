"""A probe tests whether the policy knows an answer without searching, in as few rollouts as will settle it."""

import math
from typing import NamedTuple

# The chance of a right answer has a Beta(_PRIOR, _PRIOR) prior. Below 1 it is U-shaped: most facts are known or not.
_PRIOR = 0.2


class Tally(NamedTuple):
    right: float = 0.0
    wrong: float = 0.0


def chance_known(seen: Tally, earlier: Tally, size: int, share: float) -> float:
    """Returns the chance that a full probe of `size` rollouts, of which `seen` are drawn, has at least `share` right.

    The others follow a beta-binomial distribution. `earlier` visits only shift that, so a full probe ignores them.
    """
    drawn = round(sum(seen))
    left, missing = max(0, size - drawn), math.ceil(share * max(size, drawn)) - round(seen.right)
    a, b = _PRIOR + earlier.right + seen.right, _PRIOR + earlier.wrong + seen.wrong
    return sum(
        math.comb(left, right) * math.exp(_log_beta(a + right, b + left - right) - _log_beta(a, b))
        for right in range(max(0, missing), left + 1)
    )


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
