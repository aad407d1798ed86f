import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy

from boundary_jax.errors import InputError
from boundary_jax.model import huggingface
from boundary_jax.model.architecture import read_architecture
from boundary_jax.model.decoder import Decoder, ModelSpec
from boundary_jax.model.huggingface import load_weights, save_model, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import bind
from boundary_jax.training.packing import Example
from boundary_jax.training.settings import LossSettings
from boundary_jax.training.update import Trainer, UpdateSettings
from tests import tiny

TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB_SIZE, 200)  # Longer than one attention block.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def load(folder, **options):
    spec = replace(ModelSpec(stored_architecture(folder), "float32"), **options)
    return spec, load_weights(folder, spec.architecture, make_mesh(1, 1, 1))


def logprobs(spec, weights, tokens):
    @jax.jit
    def forward(weights, tokens):
        model, length = bind(Decoder, spec, weights), tokens.shape[1]
        hidden = model(tokens, jax.numpy.arange(length)[None], jax.numpy.full((1, length), length))
        return jax.nn.log_softmax((hidden[0] @ model.head.T).astype("float32"))

    return np.asarray(forward(weights, np.array([tokens])))


def assert_matches_transformers(spec, weights, folder, tokens=TOKENS):
    expected = tiny.torch_logprobs(tiny.torch_model(folder), tokens)
    np.testing.assert_allclose(logprobs(spec, weights, tokens), expected, atol=1e-4, rtol=0)


def train_briefly(spec, weights, tokens, learning_rate):
    trainer = Trainer(
        spec,
        weights,
        make_mesh(1, 1, 1),
        LossSettings(),
        UpdateSettings(len(tokens), head_chunk=8),
        tiny.optimizer(learning_rate),
    )
    scored = np.arange(1, len(tokens))
    example = Example(
        np.array(tokens, np.int32),
        np.isin(range(len(tokens)), scored),
        np.full(len(scored), np.nan),
        supervised_weight=0.1,
    )
    for _ in range(2):
        trainer.step([[example]])
    return trainer.weights


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {}),
        ("qwen2", {"tie_word_embeddings": True, "shard_size": "50KB"}),
        ("qwen3", {}),
        ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    ],
)
def test_pitfall_19_logprobs_match_transformers(tmp_path, kind, settings):
    folder = tiny.save_model(tmp_path, kind, **settings)
    assert_matches_transformers(*load(folder), folder)


def test_real_smollm2_matches_transformers_before_and_after_training_and_export(smollm, tmp_path):
    tokens = Tokenizer(smollm).encode_prompt("{question}", "Which river runs through Lisbon, and how long is it?")

    def checked_logprobs(weights, folder):
        # Over 30 layers, transformers' own float32 rounding nears 1e-4, so the oracle runs in float64.
        ours = logprobs(spec, weights, tokens)
        gaps = np.abs(ours - tiny.torch_logprobs(tiny.torch_model(folder).double(), tokens))
        assert gaps[np.arange(len(tokens) - 1), tokens[1:]].max() < 1e-4
        assert gaps.mean() < 5e-5
        assert gaps.max() < 1e-3  # The worst of two million entries.
        return ours

    spec, weights = load(smollm)
    before = checked_logprobs(weights, smollm)
    trained = train_briefly(spec, weights, tokens, 1e-5)
    save_model(trained, spec, smollm, tmp_path)
    assert np.abs(checked_logprobs(trained, tmp_path) - before).max() > 0.1


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(("kind", "tied"), [("qwen2", True), ("qwen3", False)])
def test_pitfall_20_train_export_reload(tmp_path, monkeypatch, kind, tied, lora_rank):
    monkeypatch.setattr(huggingface, "_SHARD_BYTES", 100_000)
    source, output = tiny.save_model(tmp_path / "source", kind, tie_word_embeddings=tied), tmp_path / "output"
    spec, weights = load(source, lora_rank=lora_rank, lora_scale=2.0)
    trained = train_briefly(spec, weights, TOKENS[:32], 1e-2)
    output.mkdir()
    save_model(trained, spec, source, output)

    start = tiny.torch_logprobs(tiny.torch_model(source), TOKENS)
    assert np.abs(logprobs(spec, trained, TOKENS) - start).max() > 0.1
    assert len(list(output.glob("*.safetensors"))) > 1
    assert_matches_transformers(spec, trained, output)
    assert_matches_transformers(*load(output), output)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_pitfall_20_the_tensors_overrule_a_wrong_tied_flag(qwen3, tmp_path):
    folder = shutil.copytree(qwen3, tmp_path / "model")
    edit_config(folder, tie_word_embeddings=True)
    assert_matches_transformers(*load(folder), qwen3)


def test_weights_that_do_not_fit_the_config_are_named(tmp_path):
    folder = tiny.save_model(tmp_path, "qwen2", tie_word_embeddings=True)
    edit_config(folder, tie_word_embeddings=False)
    with pytest.raises(InputError, match=r"lack lm_head\.weight"):
        load(folder)
    edit_config(folder, tie_word_embeddings=True, intermediate_size=64)
    with pytest.raises(InputError, match=r"down_proj\.weight has shape"):
        load(folder)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file({k: v.astype(np.int8) for k, v in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(InputError, match="quantised"):
        load(folder)


def test_bfloat16_compute_is_close_to_float32(qwen3):
    spec, weights = load(qwen3)
    gap = np.abs(logprobs(replace(spec, dtype="bfloat16"), weights, TOKENS) - logprobs(spec, weights, TOKENS))
    assert 1e-4 < gap.mean() < 0.05


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "qwen3_moe", "num_experts": 128}, "mixture-of-experts"),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 64}, "sliding window"),
        ({"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope scaling 'yarn'"),
        ({"model_type": "qwen3", "quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"model_type": "llama", "hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
    ],
)
def test_unsupported_configs_are_refused_by_name(config, cause):
    with pytest.raises(InputError, match=cause):
        read_architecture(config)


def test_a_declared_but_unused_sliding_window_is_fine():
    config = {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 131072, "rope_theta": 1e6}
    architecture = read_architecture(config)
    assert architecture.qkv_bias
    assert architecture.rope_frequencies[32] == pytest.approx(1e-3)
