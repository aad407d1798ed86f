"""This module runs the decoder against a pool of cached keys and values."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, UInt

from boundary_jax.engines.prefix_cache import SCRATCH
from boundary_jax.model.attention import MASKED
from boundary_jax.model.decoder import Hidden, KeysOrValues, Layer, ModelSpec, Queries, RmsNorm, rotation_at
from boundary_jax.model.matmul import times_weight
from boundary_jax.model.sharding import AnyMesh, engine_mesh, engine_sharding, pool_sharding, replicated
from boundary_jax.model.weights import LAYERS, Weights, bind, compute_dtype, merged_weights, without_lora

# Attention reads the cache this many positions at a time, on a CPU and on an accelerator.
BLOCK, WIDE_BLOCK = 64, 1024

# Pools hold the bits of their floats, so that no backend emulates bfloat16 to write or gather slots.
Pool = UInt[Array, "N K H"]
Softmax = tuple[Array, Array, Array]  # These are the running peak, total weight and weighted sum of values.
_FLOAT_OF = {"uint16": jnp.bfloat16, "uint32": jnp.float32}
_BITS_OF = {"bfloat16": jnp.uint16, "float32": jnp.uint32}


class Chunks(NamedTuple):
    """Each row is a run of consecutive tokens of one context. Several rows may be of the same context."""

    tokens: Int[np.ndarray, "B T"]
    positions: Int[np.ndarray, "B T"]
    slots: Int[np.ndarray, "B T"]  # Where each token's key and value go.
    contexts: Int[np.ndarray, "B S"]  # The slot of each position of the row's context.


class Programs(NamedTuple):
    embed: Any
    run_layer: Any
    logits: Any


def has_static_loops(mesh: AnyMesh) -> bool:
    """An accelerator waits for the host at each turn of a loop of unknown length, which costs a CPU nothing."""
    return isinstance(mesh, Mesh) and mesh.devices.flat[0].platform != "cpu"


@cache
def decode_programs(spec: ModelSpec, pools: NamedSharding) -> Programs:
    """Returns the jitted programs. Only the weights and the pools are sharded, since all else is small."""
    whole = replicated(pools.mesh)
    return Programs(
        jax.jit(_embed, out_shardings=whole),
        jax.jit(
            partial(_run_layer, spec, pools.mesh, has_static_loops(pools.mesh)),
            donate_argnums=1,
            out_shardings=(whole, pools),
        ),
        jax.jit(partial(_logits, spec.architecture.norm_epsilon), out_shardings=whole),
    )


class CachedModel:
    """Layers run one by one through one compiled function, on the devices that the loaded weights came from.

    A scan would copy each layer's weights at every token, and unrolling would multiply the compile time.
    """

    def __init__(self, spec: ModelSpec, slots: int, cache_dtype: str) -> None:
        self._spec = spec
        self._pool_shape = (slots, spec.architecture.kv_heads, spec.architecture.head_size)
        self._pool_dtype = _BITS_OF[cache_dtype]
        self._pools: list[tuple[Pool, Pool]] = []
        self._layers: list[Weights] = []
        self._outer: Weights = {}

    def load(self, weights: Weights) -> None:
        """Takes a copy with LoRA merged, so the trainer is free to donate its own."""
        self._layers, self._outer = [], {}  # Frees the last copy before the next is made.
        shape = self._spec.architecture
        mesh = engine_mesh(weights["embed_tokens.weight"].sharding.device_set, shape.kv_heads)
        self._pool_sharding, self._static = pool_sharding(mesh, self._pool_shape), has_static_loops(mesh)
        self._programs = decode_programs(without_lora(self._spec), self._pool_sharding)
        if self._pools and self._pools[0][0].sharding.device_set != self._pool_sharding.device_set:
            self._pools = []

        def take(part: Weights, layer: int | None = None) -> Weights:
            copy = _merged_copy(self._spec, part, layer)
            return jax.device_put(copy, {name: engine_sharding(mesh, name, w.shape) for name, w in copy.items()})

        stacked = {name.removeprefix(LAYERS): weight for name, weight in weights.items() if name.startswith(LAYERS)}
        self._outer = take({name: weight for name, weight in weights.items() if not name.startswith(LAYERS)})
        self._layers = [take(stacked, layer) for layer in range(shape.layers)]

    def forward(self, chunks: Chunks) -> Hidden:
        """Writes the chunks' keys and values to the cache, and returns the last layer's output."""
        if not self._pools:
            new_pool = partial(jnp.zeros, self._pool_shape, self._pool_dtype, device=self._pool_sharding)
            self._pools = [(new_pool(), new_pool()) for _ in self._layers]
        if self._static:
            chunks = bucketed(chunks)
        hidden, chunks = self._programs.embed(self._outer["embed_tokens.weight"], chunks)
        for index, layer in enumerate(self._layers):
            hidden, self._pools[index] = self._programs.run_layer(layer, self._pools[index], hidden, chunks)
        return hidden

    def parts(self) -> tuple[ModelSpec, Float[Array, "V D"], list[Weights]]:
        """Returns what a pass without the cache needs: the spec, the embedding, and each layer's weights."""
        return without_lora(self._spec), self._outer["embed_tokens.weight"], self._layers

    def logits(self, hidden: Float[Array, "B 1 D"]) -> Float[Array, "B V"]:
        head = self._outer["embed_tokens.weight" if self._spec.architecture.tied else "lm_head.weight"]
        return self._programs.logits(self._outer["norm.weight"], head, hidden)


def bucketed(chunks: Chunks) -> Chunks:
    """Cuts or pads the contexts to a power of two of wide blocks, so that few shapes are compiled."""
    if chunks.contexts.shape[1] <= WIDE_BLOCK:
        return chunks
    width = WIDE_BLOCK << int(chunks.positions.max() // WIDE_BLOCK).bit_length()
    contexts = chunks.contexts[:, :width]
    return chunks._replace(contexts=np.pad(contexts, ((0, 0), (0, width - contexts.shape[1]))))


@partial(jax.jit, static_argnames="spec")
def _merged_copy(spec: ModelSpec, weights: Weights, layer: int | None) -> Weights:
    """Copies one layer, if the weights are stacked. Merging a whole stack would take several float32 copies of it."""
    merged = merged_weights(weights, spec.lora_scale, layer)
    return {name: jnp.array(weight, compute_dtype(name, spec)) for name, weight in merged.items()}


def _embed(embedding: Float[Array, "V D"], chunks: Chunks) -> tuple[Hidden, Chunks]:
    """It also puts the chunks on the devices, for a fraction of what `device_put` would cost at every token."""
    return embedding[chunks.tokens].astype(jnp.float32), jax.tree.map(jnp.copy, chunks)


def _logits(
    epsilon: float, norm_weight: Float[Array, " D"], head: Float[Array, "V D"], hidden: Float[Array, "B 1 D"]
) -> Float[Array, "B V"]:
    norm = RmsNorm(len(norm_weight), epsilon)
    norm.weight[...] = norm_weight.astype(jnp.float32)
    return times_weight(head.dtype.name, norm(hidden[:, 0]), head)


def _run_layer(
    spec: ModelSpec,
    mesh: AnyMesh,
    static: bool,
    weights: Weights,
    pools: tuple[Pool, Pool],
    hidden: Hidden,
    chunks: Chunks,
) -> tuple[Hidden, tuple[Pool, Pool]]:
    def attend(queries: Queries, keys: KeysOrValues, values: KeysOrValues) -> Queries:
        nonlocal pools
        pools = (_write(pools[0], chunks.slots, keys), _write(pools[1], chunks.slots, values))
        # Each device has whole heads and whole rows, so attention needs no collective.
        rows = None if len(queries) % mesh.shape["rows"] else "rows"
        heads, local = PartitionSpec(rows, None, "kv_heads"), partial(_cached_attention, static=static)
        inputs = (heads, PartitionSpec(None, "kv_heads"), PartitionSpec(rows))
        if mesh.size > 1:
            local = jax.shard_map(local, mesh=mesh, in_specs=inputs, out_specs=heads, check_vma=False)
        return local(queries, pools, chunks)

    hidden = bind(Layer, spec, weights)(hidden, rotation_at(jnp.asarray(chunks.positions), spec.architecture), attend)
    return hidden, pools


def _write(pool: Pool, slots: Int[Array | np.ndarray, "B T"], values: KeysOrValues) -> Pool:
    bits = jax.lax.bitcast_convert_type(values.astype(_FLOAT_OF[pool.dtype.name]), pool.dtype)
    return pool.at[slots].set(bits, mode="promise_in_bounds")


def _read(pool: Pool, slots: Int[Array, "B S"]) -> Float[Array, "B K S H"]:
    bits = jnp.swapaxes(pool.at[slots].get(mode="promise_in_bounds"), 1, 2)
    return jax.lax.bitcast_convert_type(bits, _FLOAT_OF[pool.dtype.name])


def _shared_length(chunks: Chunks) -> Int[Array, ""]:
    """Returns how many leading positions have the first row's slots in every row that reads them."""
    unread = jnp.arange(chunks.contexts.shape[1]) > chunks.positions.max(1, keepdims=True)
    is_padding = chunks.slots[:, :1] == SCRATCH
    return ((chunks.contexts == chunks.contexts[0]) | unread | is_padding).all(0).cumprod().sum()


@jax.named_scope("cached_attention")
def _cached_attention(queries: Queries, pools: tuple[Pool, Pool], chunks: Chunks, static: bool) -> Queries:
    """Runs an online softmax over blocks of the contexts: all of them if `static`, and else up to the longest."""
    width = chunks.contexts.shape[1]
    size = min(width, WIDE_BLOCK) if static else BLOCK
    blocks = width // size if static else chunks.positions.max() // size + 1
    rows, length, kv_heads, group, head_size = queries.shape
    folded = jnp.swapaxes(queries, 1, 2).reshape(rows, kv_heads, length * group, head_size)
    positions = jnp.repeat(chunks.positions, group, axis=1)[:, None, :, None]

    def add_block(queries: Array, positions: Array, block: Array, running: Softmax) -> Softmax:
        peak, total, mixed = running
        slots = jax.lax.dynamic_slice_in_dim(chunks.contexts[: len(queries)], block * size, size, axis=1)
        keys, values = (_read(pool, slots).astype(queries.dtype) for pool in pools)
        scores = jnp.einsum("bkqh,bksh->bkqs", queries, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(block * size + jnp.arange(size) <= positions, scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        probs, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        added = jnp.einsum("bkqs,bksh->bkqh", probs.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return new_peak, total * fade + probs.sum(-1, keepdims=True), mixed * fade + added

    def as_one_row(x: Array) -> Array:
        return jnp.swapaxes(x, 0, 1).reshape(1, x.shape[1], -1, x.shape[3])

    def as_rows(x: Array) -> Array:
        return jnp.swapaxes(x.reshape(kv_heads, rows, -1, x.shape[3]), 0, 1)

    column = jnp.zeros((*folded.shape[:-1], 1))
    running = (column + MASKED, column, jnp.zeros(folded.shape))
    shared: Array | int = 0
    if not static and length == 1 and rows > 1:
        # In decoding, a block that all rows share, such as an instruction's, is gathered once for one product.
        shared = jnp.minimum(_shared_length(chunks) // size, blocks)
        together = partial(add_block, as_one_row(folded), as_one_row(positions))
        running = jax.tree.map(as_rows, jax.lax.fori_loop(0, shared, together, jax.tree.map(as_one_row, running)))
    _, total, mixed = jax.lax.fori_loop(shared, blocks, partial(add_block, folded, positions), running)
    mixed = (mixed / total).astype(queries.dtype).reshape(rows, kv_heads, length, group, head_size)
    return jnp.swapaxes(mixed, 1, 2)
