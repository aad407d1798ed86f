"""This one Flax NNX decoder runs Llama, Qwen2.5 and Qwen3.

Weights keep their Hugging Face names and [out, in] layout, with the layers stacked on a leading axis.
Matmuls run in the compute dtype; norms, rotations and the residual stream are float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from boundary_jax.model.architecture import Architecture
from boundary_jax.model.attention import KeysOrValues, Queries, tree_attention
from boundary_jax.model.fused_attention import fused_attention
from boundary_jax.model.matmul import SAVED, bitcast, project, saved_as
from boundary_jax.model.sharding import ROW_AXES, VOCABULARY_AXES, constrain_sharding, split_rows

Attend = Callable[[Queries, KeysOrValues, KeysOrValues], Queries]
Hidden = Float[Array, "B T D"]

_INITIAL_SCALE = 0.02


@dataclass(frozen=True)
class ModelSpec:
    """A spec holds an architecture and the options for running it."""

    architecture: Architecture
    dtype: str = "bfloat16"
    remat: bool = True
    lora_rank: int = 0
    lora_scale: float = 1.0
    attention: str = "plain"  # Packed rows use `tree_attention`, or the JAX kernel that `choose_attention` names.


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
            narrow = saved_as(dtype, project(dtype, flat, self.lora_a[...]) * self.spec.lora_scale)
            y += project(dtype, narrow, self.lora_b[...])
        if self.bias is not None:
            y += self.bias[...].astype(dtype)
        return saved_as(dtype, y.reshape(*x.shape[:-1], -1))


class Embedding(nnx.Module):
    def __init__(self, arch: Architecture, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.normal((arch.vocab_size, arch.width)) * _INITIAL_SCALE)


class RmsNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.weight = nnx.Param(jnp.ones(size))

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * self.weight[...]


Rotation = tuple[Float[Array, "B T 1 half_H"], Float[Array, "B T 1 half_H"]]


def rotation_at(positions: Int[Array, "B T"], arch: Architecture) -> Rotation:
    angles = positions[..., None, None] * jnp.asarray(arch.rope_frequencies, jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: Float[Array, "B T heads H"], rotation: Rotation) -> Float[Array, "B T heads H"]:
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        arch = spec.architecture
        query_size, key_size = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
        self.q_proj = Linear(spec, arch.width, query_size, arch.qkv_bias, rngs)
        self.k_proj = Linear(spec, arch.width, key_size, arch.qkv_bias, rngs)
        self.v_proj = Linear(spec, arch.width, key_size, arch.qkv_bias, rngs)
        self.o_proj = Linear(spec, query_size, arch.width, arch.output_bias, rngs)
        if arch.qk_norm:
            self.q_norm = RmsNorm(arch.head_size, arch.norm_epsilon)
            self.k_norm = RmsNorm(arch.head_size, arch.norm_epsilon)

    def __call__(self, x: Hidden, rotation: Rotation, attend: Attend) -> Hidden:
        arch, (rows, length, _) = self.spec.architecture, x.shape
        queries, keys, values = (
            projection(x).reshape(rows, length, -1, arch.head_size)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if arch.qk_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries = (_rotate(queries, rotation) * arch.head_size**-0.5).astype(self.spec.dtype)
        keys, values = _rotate(keys, rotation).astype(self.spec.dtype), values.astype(self.spec.dtype)
        out = attend(queries.reshape(rows, length, arch.kv_heads, -1, arch.head_size), keys, values)
        return self.o_proj(out.reshape(rows, length, -1))


class Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        arch = spec.architecture
        self.gate_proj = Linear(spec, arch.width, arch.mlp_width, arch.mlp_bias, rngs)
        self.up_proj = Linear(spec, arch.width, arch.mlp_width, arch.mlp_bias, rngs)
        self.down_proj = Linear(spec, arch.mlp_width, arch.width, arch.mlp_bias, rngs)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    """`attend` is all that differs between the trainer's packed rows and the engine's KV cache."""

    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        arch = spec.architecture
        self.input_layernorm = RmsNorm(arch.width, arch.norm_epsilon)
        self.self_attn = Attention(spec, rngs)
        self.post_attention_layernorm = RmsNorm(arch.width, arch.norm_epsilon)
        self.mlp = Mlp(spec, rngs)

    def __call__(self, x: Hidden, rotation: Rotation, attend: Attend) -> Hidden:
        with jax.named_scope("attention"):
            x += self.self_attn(self.input_layernorm(x), rotation, attend)
        with jax.named_scope("mlp"):
            return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        arch = spec.architecture
        self.embed_tokens = Embedding(arch, rngs)
        self.layers = nnx.vmap(lambda key: Layer(spec, nnx.Rngs(key)))(jax.random.split(rngs(), arch.layers))
        self.norm = RmsNorm(arch.width, arch.norm_epsilon)
        self.lm_head = None if arch.tied else Embedding(arch, rngs)

    @property
    def head(self) -> Float[Array, "V D"]:
        """Each device computes logits for its own part of the vocabulary, so none needs the whole head."""
        return constrain_sharding(
            (self.lm_head or self.embed_tokens).weight[...].astype(self.spec.dtype), VOCABULARY_AXES, None
        )

    def __call__(self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"], ends: Int[Array, "B T"]) -> Hidden:
        """Returns the hidden states that the head reads. `tree_attention` explains `ends`."""
        rotation = rotation_at(positions, self.spec.architecture)

        fused = partial(fused_attention, implementation=self.spec.attention)
        attend = partial(tree_attention if self.spec.attention == "plain" else fused, ends=ends)

        def between_layers(x: Hidden) -> Hidden:
            """The backward pass needs each layer's input, so devices that share a row each save a part of it."""
            return constrain_sharding(split_rows(x), ROW_AXES, "tensor", None)

        def run_layer(x: Hidden, layer: Layer) -> tuple[Hidden, None]:
            layer = jax.tree.map(partial(bitcast, "uint16", "bfloat16"), layer)
            return between_layers(layer(split_rows(x), rotation, attend)), None

        # Each device looks every row up in its own columns. Left alone, XLA would gather the whole table.
        embedded = constrain_sharding(self.embed_tokens.weight[...][tokens], "data", None, "fsdp")
        x = between_layers(embedded.astype(self.spec.dtype).astype(jnp.float32))
        # Even with remat off, only the projections are saved: the rest is cheaper to recompute than to store.
        keep = None if self.spec.remat else jax.checkpoint_policies.save_only_these_names(SAVED)
        # Layers are sliced as bits, or a CPU would widen the whole stack to float32. Only frozen weights are bfloat16.
        layers = jax.tree.map(partial(bitcast, "bfloat16", "uint16"), self.layers)
        x, _ = jax.lax.scan(jax.checkpoint(run_layer, prevent_cse=False, policy=keep), x, layers)
        return self.norm(x).astype(self.spec.dtype)
