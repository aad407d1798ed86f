"""Weights reach a stand-in for an SGLang server, which needs no SGLang."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from boundary_jax.engines.sglang_server import Server
from boundary_jax.engines.snapshots import Snapshots
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import load_weights, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import new_adapters
from tests import quick, sglang

MODEL = quick.SOURCE / "run/start"


@contextlib.contextmanager
def stand_in(logprobs):
    """Yields its address and the weight files that it was told to load. It answers a probe with `logprobs()`."""
    held, loaded = {"weight_version": "default"}, []

    def reply(route, body, forward):
        if route == "/update_weights_from_disk":
            held["weight_version"] = body["weight_version"]
            loaded.append((Path(body["model_path"]) / "model.safetensors").read_bytes())
        meta = {"finish_reason": {"type": "length"}, "input_token_logprobs": [[0], *([float(x)] for x in logprobs())]}
        return 200, {**held, "max_req_input_len": 1024, "model_path": str(MODEL), "meta_info": held | meta}

    with sglang.proxy("unused", reply) as url:
        yield url, loaded


def start():
    spec = ModelSpec(stored_architecture(MODEL), "float32")
    return spec, load_weights(MODEL, spec.architecture, make_mesh(1, 1, 1))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_policy_is_pushed_after_a_frozen_model_of_the_same_version(tmp_path, lora_rank):
    spec, policy = start()
    frozen, spec = {name: 1.1 * weight for name, weight in policy.items()}, replace(spec, lora_rank=lora_rank)
    policy |= new_adapters(spec, 0, make_mesh(1, 1, 1)) if lora_rank else {}
    snapshots, written = Snapshots(spec, Tokenizer(MODEL), MODEL, tmp_path), []
    with stand_in(lambda: written[-1].logprobs) as (url, loaded):
        server = Server(url, 256, 1, 0.3, 0)
        for weights in (frozen, policy):
            written.append(snapshots.load(weights, 0))
            server.ensure_weights(written[-1])
    assert len(set(loaded)) == 2
    assert not np.allclose(written[0].logprobs, written[1].logprobs)
