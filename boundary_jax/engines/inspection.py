"""This module reads a sequence's entropies and its last layer's attention, which sampling never keeps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from boundary_jax.engines.cached_model import BLOCK, CachedModel
from boundary_jax.engines.engine import Inspect, Inspection
from boundary_jax.model.attention import MASKED
from boundary_jax.model.decoder import Hidden, KeysOrValues, Layer, ModelSpec, Queries, rotation_at
from boundary_jax.model.weights import Weights, bind

_LOGIT_ROWS = 16


def inspect(model: CachedModel, need: Inspect) -> Inspection:
    """Pads to whole blocks, so that few shapes are compiled. Attention is causal, so the padding changes nothing."""
    (spec, embedding, layers), length = model.parts(), len(need.tokens)
    hidden = _embed(embedding, np.pad(need.tokens, (0, -length % BLOCK))[None])
    for layer in layers:
        hidden, probs = _run_layer(spec, layer, hidden)
    attention, entropies = np.asarray(probs)[:, :length, :length], np.zeros(0)
    if need.last:
        positions = np.pad(np.arange(length - need.last, length) - 1, (0, -need.last % _LOGIT_ROWS))
        entropies = np.asarray(_entropy(model.logits(_rows_at(hidden, positions))))[: need.last]
    return Inspection(entropies, attention.mean(0), attention.max(1).mean(0))


@jax.jit
def _embed(embedding: Float[Array, "V D"], tokens: Int[Array, "1 T"]) -> Hidden:
    return embedding[tokens].astype(jnp.float32)


@jax.jit
def _rows_at(hidden: Hidden, positions: Int[Array, " R"]) -> Float[Array, "R 1 D"]:
    return hidden[0, positions, None]


@jax.jit
def _entropy(logits: Float[Array, "B V"]) -> Float[Array, " B"]:
    return jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1)


@partial(jax.jit, static_argnames="spec")
def _run_layer(spec: ModelSpec, weights: Weights, hidden: Hidden) -> tuple[Hidden, Float[Array, "heads T T"]]:
    length, kept = hidden.shape[1], []

    def attend(queries: Queries, keys: KeysOrValues, values: KeysOrValues) -> Queries:
        scores = jnp.einsum("btkgh,bskh->bkgts", queries, keys, preferred_element_type=jnp.float32)
        kept.append(jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, MASKED)))
        return jnp.einsum("bkgts,bskh->btkgh", kept[0], values.astype(jnp.float32)).astype(queries.dtype)

    hidden = bind(Layer, spec, weights)(hidden, rotation_at(jnp.arange(length)[None], spec.architecture), attend)
    return hidden, kept[0].reshape(-1, length, length)
