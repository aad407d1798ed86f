"""The shape annotations are checked while the tests run."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

from boundary_jax.model.attention import tree_attention
from boundary_jax.training.packing import Example
from tests import shapes


@pytest.mark.parametrize(("ends", "dtype"), [((1, 5), jnp.int32), ((4,), jnp.int32), ((1, 4), jnp.float32)])
def test_a_call_with_a_wrong_shape_or_dtype_is_refused(ends, dtype):
    queries, keys = jnp.zeros((1, 4, 2, 3, 8)), jnp.zeros((1, 4, 2, 8))
    assert jax.eval_shape(tree_attention, queries, keys, keys, jnp.ones((1, 4), jnp.int32)).shape == queries.shape
    with pytest.raises(TypeCheckError, match="parameter 'ends'"):
        jax.eval_shape(tree_attention, queries, keys, keys, jnp.ones(ends, dtype))


def test_a_dataclass_whose_fields_disagree_is_refused():
    with pytest.raises(TypeCheckError, match="parameter 'loss_mask'"):
        Example(np.zeros(4, np.int32), np.ones(3, bool), np.zeros(3))


def test_no_module_was_imported_before_the_hook():
    for name in shapes.annotated_modules():
        assert "jaxtyping" in type(importlib.import_module(name).__loader__).__module__, name
