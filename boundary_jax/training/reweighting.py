"""Some loss weights depend on a whole mini-batch, so they come from a forward pass before its gradient."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from boundary_jax.training.packing import Rows

PerTerm = Float[np.ndarray, "B E"]


def weigh_by_entropy(batches: Sequence[Rows], entropies: Sequence[PerTerm], strength: float) -> list[Rows]:
    """Gives rows AEPO's advantage A (1 + strength z), where z is a token's entropy, standardised over the RL loss."""
    in_loss = np.stack(entropies)[np.stack([rows.terms.rl_weight != 0 for rows in batches])]
    if len(in_loss) < 2:
        return list(batches)
    factors = 1 + strength * (np.stack(entropies) - in_loss.mean()) / (in_loss.std(ddof=1) + 1e-8)
    return [rows.with_terms(advantage=rows.terms.advantage * factors[n]) for n, rows in enumerate(batches)]


def weigh_pairs(batches: Sequence[Rows], log_ratios: Mapping[int, PerTerm], beta: float) -> tuple[list[Rows], float]:
    """Returns rows whose supervised loss has the gradient of DPO's -log sigmoid(beta margin), and that loss.

    `log_ratios` holds log pi - log pi_ref for the micro-batches that hold pairs. A pair's margin is the chosen
    rollout's mean of that less the rejected one's. The loss's gradient is the margin's times
    -beta sigmoid(-beta margin), so a pair may be split over micro-batches.
    """
    weights = np.stack([rows.terms.supervised_weight for rows in batches])
    paired = weights != 0
    _, pairs = np.unique(np.stack([rows.terms.sequence_id for rows in batches])[paired], return_inverse=True)
    log_ratio = np.stack([log_ratios.get(index, weights[index]) for index in range(len(batches))])[paired]
    pair_weights = np.bincount(pairs, np.maximum(weights[paired], 0))
    margins = beta * np.bincount(pairs, weights[paired] * log_ratio) / pair_weights
    weights[paired] *= beta * np.exp(-np.logaddexp(0, margins))[pairs]
    reweighted = [rows.with_terms(supervised_weight=weights[n]) for n, rows in enumerate(batches)]
    return reweighted, float(pair_weights @ np.logaddexp(0, -margins))
