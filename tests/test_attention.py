"""Attention over packed trees. A CPU has no cuDNN, so the fused path runs on JAX's other implementation of it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from boundary_jax.model.attention import tree_attention
from boundary_jax.model.fused_attention import choose_attention, fused_attention
from boundary_jax.model.huggingface import declared_architecture
from boundary_jax.model.matmul import transposed_matmul
from boundary_jax.model.sharding import make_mesh


@pytest.mark.parametrize("length", [40, 1400])
@pytest.mark.parametrize("attend", [tree_attention, partial(fused_attention, implementation="xla")])
def test_pitfall_18_a_neighbour_or_padding_changes_nothing(attend, length):
    rng, (prefix, first, second) = np.random.default_rng(0), (4, length // 2, length - 5)
    ends = np.r_[[second] * prefix, [first] * (first - prefix), [second] * (second - first), second + 1 : length + 1]
    own = np.r_[:prefix, first:second]
    inputs = [rng.normal(size=(1, length, 2, *group, 8)).astype(np.float32) for group in ((3,), (), ())]

    @jax.jit
    def results(inputs, ends, own):
        mixed, pull_back = jax.vjp(lambda *inputs: attend(*inputs, ends[None])[:, own], *inputs)
        return mixed, *(gradient[:, own] for gradient in pull_back(jnp.cos(mixed)))

    alone = results([x[:, own] for x in inputs], np.full(len(own), len(own)), np.arange(len(own)))
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-4), results(inputs, ends, own), alone)


@pytest.mark.parametrize("batch", [(), (1, 1), (2, 3)])
@pytest.mark.parametrize(
    ("rows", "left", "right"), [(1, 8, 8), (64, 1, 1), (64, 1, 48), (64, 96, 1), (64, 96, 4), (9, 40, 33)]
)
def test_the_turned_product_is_the_plain_one(batch, rows, left, right):
    rng = np.random.default_rng(0)
    first, second = (rng.integers(-9, 9, (*batch, rows, width)).astype(np.float32) for width in (left, right))
    found = jax.jit(partial(transposed_matmul, "bfloat16"))(first, second)
    np.testing.assert_array_equal(found, first.mT @ second)


@pytest.mark.parametrize("mesh", [(1, 1, 1), (1, 2, 2), (1, 1, 4)])
def test_a_kernel_that_agrees_is_chosen(qwen3, mesh):
    assert choose_attention(declared_architecture(qwen3), "bfloat16", 64, make_mesh(*mesh), "xla") == "xla"


@pytest.mark.parametrize("fault", ["ignores the mask", "has a wrong gradient", "gives NaN"])
def test_pitfall_18_a_faulty_kernel_is_not_used(qwen3, monkeypatch, caplog, fault):
    real = jax.nn.dot_product_attention
    faulty = {
        "ignores the mask": lambda *inputs, mask, **options: real(*inputs, **options),
        "has a wrong gradient": lambda q, k, v, **options: real(q, jax.lax.stop_gradient(k), v, **options),
        "gives NaN": lambda *inputs, **options: real(*inputs, **options) * jnp.nan,
    }
    monkeypatch.setattr(jax.nn, "dot_product_attention", faulty[fault])
    assert choose_attention(declared_architecture(qwen3), "bfloat16", 64, make_mesh(1, 1, 1), "xla") == "plain"


def test_the_cudnn_call_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    for check in ("check_compute_capability", "is_cuda_compute_capability_equal"):
        monkeypatch.setattr(fused_attention_stablehlo, check, lambda capability: True)
    inputs = [jax.ShapeDtypeStruct((1, 8192, 8, *group, 128), jnp.bfloat16) for group in ((4,), (), ())]
    gradient = jax.jit(jax.grad(lambda inputs, ends: fused_attention(*inputs, ends).sum()))
    text = gradient.trace(inputs, np.zeros((1, 8192), np.int32)).lower(lowering_platforms=("cuda",)).as_text()
    assert "CustomSPMDPartitioning" in text or "cudnn" in text
    assert "x32x8192x8192x" not in text
