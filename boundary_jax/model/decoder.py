"""One Flax NNX decoder for Llama, Qwen2.5 and Qwen3.

Weights keep their Hugging Face names and [out, in] layout, with the layers stacked on a leading axis.
Matrix products run in the compute dtype; norms, rotations and the residual stream are float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from boundary_jax.model.architecture import Architecture
from boundary_jax.model.attention import tree_attention
from boundary_jax.model.fused_attention import fused_attention
from boundary_jax.model.matmul import KEPT, kept, project, recast
from boundary_jax.model.sharding import ROW_AXES, VOCABULARY_AXES, constrain_sharding

Queries = Float[Array, "B T K G H"]
KeysOrValues = Float[Array, "B T K H"]
Attend = Callable[[Queries, KeysOrValues, KeysOrValues], Queries]
Hidden = Float[Array, "B T D"]

_INITIAL_SCALE = 0.02


@dataclass(frozen=True)
class ModelSpec:
    """An architecture and how to run it."""

    architecture: Architecture
    dtype: str = "bfloat16"
    remat: bool = True
    lora_rank: int = 0
    lora_scale: float = 1.0
    attention: str = "plain"  # Of packed rows. Otherwise one of JAX's implementations, as `choose_attention` finds.


class Linear(nnx.Module):
    def __init__(self, spec: ModelSpec, inputs: int, outputs: int, bias: bool, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.weight = nnx.Param(rngs.normal((outputs, inputs)) * _INITIAL_SCALE)
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        if spec.lora_rank:
            self.lora_a = nnx.LoRAParam(rngs.normal((spec.lora_rank, inputs)) * inputs**-0.5)
            self.lora_b = nnx.LoRAParam(jnp.zeros((outputs, spec.lora_rank)))

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        dtype, flat = self.spec.dtype, x.reshape(-1, x.shape[-1])
        y = project(dtype, flat, self.weight[...])
        if self.spec.lora_rank:
            narrow = kept(dtype, project(dtype, flat, self.lora_a[...]) * self.spec.lora_scale)
            y += project(dtype, narrow, self.lora_b[...])
        if self.bias is not None:
            y += self.bias[...].astype(dtype)
        return kept(dtype, y.reshape(*x.shape[:-1], -1))


class Embedding(nnx.Module):
    def __init__(self, shape: Architecture, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.normal((shape.vocab_size, shape.width)) * _INITIAL_SCALE)


class RmsNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.weight = nnx.Param(jnp.ones(size))

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * self.weight[...]


Rotation = tuple[Float[Array, "B T 1 H/2"], Float[Array, "B T 1 H/2"]]


def rotation_at(positions: Int[Array, "B T"], shape: Architecture) -> Rotation:
    angles = positions[..., None, None] * jnp.asarray(shape.rope_frequencies, jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: Float[Array, "B T heads H"], rotation: Rotation) -> Float[Array, "B T heads H"]:
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        shape = spec.architecture
        query_size, key_size = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self.q_proj = Linear(spec, shape.width, query_size, shape.qkv_bias, rngs)
        self.k_proj = Linear(spec, shape.width, key_size, shape.qkv_bias, rngs)
        self.v_proj = Linear(spec, shape.width, key_size, shape.qkv_bias, rngs)
        self.o_proj = Linear(spec, query_size, shape.width, shape.output_bias, rngs)
        if shape.qk_norm:
            self.q_norm = RmsNorm(shape.head_size, shape.norm_epsilon)
            self.k_norm = RmsNorm(shape.head_size, shape.norm_epsilon)

    def __call__(self, x: Hidden, rotation: Rotation, attend: Attend) -> Hidden:
        shape, (rows, length, _) = self.spec.architecture, x.shape
        queries, keys, values = (
            projection(x).reshape(rows, length, -1, shape.head_size)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if shape.qk_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries = (_rotate(queries, rotation) * shape.head_size**-0.5).astype(self.spec.dtype)
        keys, values = _rotate(keys, rotation).astype(self.spec.dtype), values.astype(self.spec.dtype)
        mixed = attend(queries.reshape(rows, length, shape.kv_heads, -1, shape.head_size), keys, values)
        return self.o_proj(mixed.reshape(rows, length, -1))


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        shape = spec.architecture
        self.gate_proj = Linear(spec, shape.width, shape.mlp_width, shape.mlp_bias, rngs)
        self.up_proj = Linear(spec, shape.width, shape.mlp_width, shape.mlp_bias, rngs)
        self.down_proj = Linear(spec, shape.mlp_width, shape.width, shape.mlp_bias, rngs)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    """`attend` is all that differs between the trainer's packed rows and the engine's KV cache."""

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        shape = spec.architecture
        self.input_layernorm = RmsNorm(shape.width, shape.norm_epsilon)
        self.self_attn = Attention(spec, rngs)
        self.post_attention_layernorm = RmsNorm(shape.width, shape.norm_epsilon)
        self.mlp = Mlp(spec, rngs)

    def __call__(self, x: Hidden, rotation: Rotation, attend: Attend) -> Hidden:
        with jax.named_scope("attention"):
            x += self.self_attn(self.input_layernorm(x), rotation, attend)
        with jax.named_scope("mlp"):
            return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        shape = spec.architecture
        self.embed_tokens = Embedding(shape, rngs)
        self.layers = nnx.vmap(lambda key: Layer(spec, nnx.Rngs(key)))(jax.random.split(rngs(), shape.layers))
        self.norm = RmsNorm(shape.width, shape.norm_epsilon)
        self.lm_head = None if shape.tied else Embedding(shape, rngs)

    @property
    def head(self) -> Float[Array, "V D"]:
        """Each device scores its own part of the vocabulary, so none needs the whole head."""
        return constrain_sharding(
            (self.lm_head or self.embed_tokens).weight[...].astype(self.spec.dtype), VOCABULARY_AXES, None
        )

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        ends: Int[Array, "B T"],
        constrain: Callable[[Hidden], Hidden] = lambda hidden: hidden,
    ) -> Hidden:
        """The hidden states that the head reads. `tree_attention` explains `ends`.

        `constrain` pins the sharding of the residual stream.
        """
        rotation = rotation_at(positions, self.spec.architecture)

        fused = partial(fused_attention, implementation=self.spec.attention)
        attend = partial(tree_attention if self.spec.attention == "plain" else fused, ends=ends)

        def between_layers(x: Hidden) -> Hidden:
            """These are kept for the backward pass, so devices that share a row each take a part of it."""
            return constrain_sharding(constrain(x), ROW_AXES, "tensor", None)

        def run_layer(x: Hidden, layer: Layer) -> tuple[Hidden, None]:
            layer = jax.tree.map(partial(recast, "uint16", "bfloat16"), layer)
            return between_layers(layer(constrain(x), rotation, attend)), None

        # Each device looks every row up in its own columns. Left alone, XLA would gather the whole table.
        embedded = constrain_sharding(self.embed_tokens.weight[...][tokens], "data", None, "fsdp")
        x = between_layers(embedded.astype(self.spec.dtype).astype(jnp.float32))
        # Even with remat off, only the projections are kept: the rest is cheaper to redo than to store.
        keep = None if self.spec.remat else jax.checkpoint_policies.save_only_these_names(KEPT)
        # Sliced as bits, or a CPU would widen the whole stack to float32 first. Only frozen weights are bfloat16.
        layers = jax.tree.map(partial(recast, "bfloat16", "uint16"), self.layers)
        x, _ = jax.lax.scan(jax.checkpoint(run_layer, prevent_cse=False, policy=keep), x, layers)
        return self.norm(x).astype(self.spec.dtype)
