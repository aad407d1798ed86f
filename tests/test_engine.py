from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers

from boundary_jax.engines import cached_model, jax_engine
from boundary_jax.engines.cached_model import CachedModel
from boundary_jax.engines.engine import GREEDY, Finish, Request, Sampling
from boundary_jax.engines.jax_engine import JaxEngine
from boundary_jax.engines.sampling import sample
from boundary_jax.errors import DivergenceError
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import load_weights, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.training.packing import example_of
from boundary_jax.training.settings import LossSettings
from boundary_jax.training.update import Trainer, UpdateSettings
from boundary_jax.trajectory import Author, Span
from tests import tiny


def load(folder):
    spec = ModelSpec(stored_architecture(folder), "float32")
    return spec, load_weights(folder, spec.architecture, make_mesh(1, 1, 1))


def make_engine(folder, concurrency=4, cache_dtype="float32"):
    spec, weights = load(folder)
    engine = JaxEngine(spec, Tokenizer(folder), 200, concurrency, cache_dtype)
    engine.load(weights, 0)
    return engine


def random_tokens(length, seed=0):
    return tuple(np.random.default_rng(seed).integers(0, 256, length).tolist())


def generate(engine, prompts, new_tokens=12, stop=(), sampling=GREEDY):
    """Keeps the engine full, as the agent does."""
    waiting = [Request(index, prompt, new_tokens, stop, (7, index), sampling) for index, prompt in enumerate(prompts)]
    done, room = {}, engine.concurrency
    while len(done) < len(prompts):
        engine.submit(waiting[:room])
        waiting, finished = waiting[room:], engine.collect()
        done |= {completion.rollout: completion for completion in finished}
        room = len(finished)
    return [done[index] for index in range(len(prompts))]


def expected_logprobs(model, prompt, tokens, temperature=1.0):
    table = tiny.torch_logprobs(model, prompt + tokens, temperature)[len(prompt) - 1 : -1]
    return table[np.arange(len(tokens)), tokens]


@pytest.fixture
def computed(monkeypatch):
    """The (shape, real tokens) of each call of the model."""
    calls, forward = [], CachedModel.forward

    def counting(self, chunks):
        calls.append((chunks.tokens.shape, np.count_nonzero(chunks.slots)))
        return forward(self, chunks)

    monkeypatch.setattr(CachedModel, "forward", counting)
    return calls


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_decoding_matches_transformers(qwen3, penalty):
    prompts = [random_tokens(length, length) for length in (1, 2, 17, 63, 64, 150)]
    completions = generate(make_engine(qwen3), prompts, sampling=Sampling(0.0, repetition_penalty=penalty))
    model = tiny.torch_model(qwen3)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = model.generate(
            torch.tensor([prompt]), max_new_tokens=len(completion.tokens), do_sample=False, repetition_penalty=penalty
        )
        assert list(completion.tokens) == expected[0, len(prompt) :].tolist()


def test_logprobs_stay_right_while_prefixes_are_shared_and_evicted(qwen3, computed):
    stems = [random_tokens(150, seed) for seed in range(12)]
    prompts = [stem[:length] for stem in stems for length in (150, 90, 150, 91)] + stems[:2]
    completions = generate(make_engine(qwen3), prompts, new_tokens=20, sampling=Sampling(0.8))
    assert sum(real for _, real in computed) > 2 * 4 * 200  # Twice the cache's size.
    assert len({shape for shape, _ in computed}) <= 8
    model = tiny.torch_model(qwen3)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = expected_logprobs(model, prompt, completion.tokens, 0.8)
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_rows_that_share_an_instruction_decode_as_transformers_does(qwen3, monkeypatch):
    shared, forward = set(), CachedModel.forward

    def noting(self, chunks):
        if chunks.tokens.shape[1] == 1 and np.count_nonzero(chunks.slots) > 1:
            shared.add(int(cached_model._shared_length(chunks)))
        return forward(self, chunks)

    monkeypatch.setattr(CachedModel, "forward", noting)
    instruction, model = random_tokens(135), tiny.torch_model(qwen3)
    prompts = [instruction + random_tokens(length, length) for length in (1, 9, 40, 3, 20)]
    prompts += [instruction[:70] + random_tokens(30, 1), instruction[:60]]
    completions = generate(make_engine(qwen3, concurrency=3), prompts, sampling=Sampling(0.8))
    assert {length // cached_model.BLOCK for length in shared} == {1, 2}
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = expected_logprobs(model, prompt, completion.tokens, 0.8)
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_a_prompt_is_prefilled_once_and_the_cache_outlives_a_search(qwen3, computed):
    engine, prompt = make_engine(qwen3), random_tokens(100)
    turns = generate(engine, [prompt] * 4, new_tokens=5)
    assert sum(real for _, real in computed) == 100 + 4
    generate(engine, [prompt + turns[0].tokens + random_tokens(40, seed=1)], new_tokens=5)
    assert sum(real for _, real in computed) == 100 + 5 + 40 + 4


def test_a_short_request_does_not_wait_for_a_long_one(qwen3):
    engine = make_engine(qwen3)
    engine.submit([Request(0, (1, 2), 30, (), (0,)), Request(1, (3, 4), 2, (), (1,))])
    assert [[completion.rollout for completion in engine.collect()] for _ in range(2)] == [[], [1]]
    engine.submit([Request(2, (5, 6), 2, (), (2,))])
    assert [completion.rollout for _ in range(8) for completion in engine.collect()] == [2]


def test_each_request_has_its_own_sampling_and_watches_its_own_ids(qwen3):
    engine, prompt, model, done = make_engine(qwen3), random_tokens(20), tiny.torch_model(qwen3), {}
    samplings, watches = [GREEDY, Sampling(0.5), Sampling()], [(3, 1, 2), (7,), ()]
    engine.submit([Request(n, prompt, 3, (), (n,), samplings[n], watch=watches[n]) for n in range(3)])
    while len(done) < 3:
        done |= {completion.rollout: completion for completion in engine.collect()}
    for n, temperature in enumerate([1.0, 0.5, 1.0]):
        expected = expected_logprobs(model, prompt, done[n].tokens, temperature)
        np.testing.assert_allclose(done[n].logprobs, expected, atol=1e-4)
        first = tiny.torch_logprobs(model, prompt, temperature)[-1]
        np.testing.assert_allclose(done[n].watched, first[list(watches[n])], atol=1e-4)


def test_a_cancelled_request_frees_its_room_and_still_computes_a_prefix_that_it_shares(qwen3):
    engine, stem = make_engine(qwen3, concurrency=2), random_tokens(100)
    for rollout in range(10, 20):  # Far more than the cache holds.
        engine.submit([Request(rollout, random_tokens(150, rollout), 30, (), (0,))])
        engine.cancel(rollout)
    engine.submit([Request(0, stem, 30, (), (0,)), Request(1, (*stem, 5), 3, (), (1,))])
    engine.cancel(0)
    (completion,) = [completion for _ in range(40) for completion in engine.collect()]
    expected = expected_logprobs(tiny.torch_model(qwen3), (*stem, 5), completion.tokens)
    np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_samples_depend_on_their_seed_and_not_on_their_batch(qwen3):
    prompts = [random_tokens(20)] * 6
    crowded, again = (
        generate(make_engine(qwen3, cache_dtype="bfloat16"), prompts, sampling=Sampling()) for _ in range(2)
    )
    alone = generate(make_engine(qwen3, concurrency=1, cache_dtype="bfloat16"), prompts, sampling=Sampling())
    assert crowded == again
    assert [completion.tokens for completion in crowded] == [completion.tokens for completion in alone]
    assert len({completion.tokens for completion in crowded}) == 6


def test_new_weights_are_used_on_a_cached_prompt(qwen3):
    engine, prompt, (_, weights) = make_engine(qwen3), random_tokens(30), load(qwen3)
    (before,) = generate(engine, [prompt])
    changed = weights | {"layers.self_attn.v_proj.weight": -weights["layers.self_attn.v_proj.weight"]}
    engine.load(changed, 5)
    fresh = make_engine(qwen3)
    fresh.load(changed, 5)
    (after,) = generate(engine, [prompt])
    assert [after] == generate(fresh, [prompt])
    assert (after.weight_version, after.tokens == before.tokens) == (5, False)


def test_non_finite_weights_stop_the_engine(qwen3):
    engine, (_, weights) = make_engine(qwen3), load(qwen3)
    engine.load(weights | {"norm.weight": weights["norm.weight"] * np.nan}, 9)
    (failure,) = generate(engine, [(1, 2)], sampling=Sampling())
    assert isinstance(failure.error, DivergenceError)
    assert "version 9" in str(failure.error)


@pytest.mark.parametrize(
    ("text", "kept", "finish"),
    [
        ("<search>a</search>. and more", "<search>a</search>.", Finish.STOP),
        ("a<|im_end|>b", "a<|im_end|>", Finish.END_OF_TURN),
    ],
)
def test_pitfalls_04_and_05_generation_ends_at_the_tag_after_a_padding_id(qwen3, monkeypatch, text, kept, finish):
    tokenizer, padding_id = Tokenizer(qwen3), tiny.VOCAB_SIZE - 1
    script = iter((padding_id, *tokenizer.encode(text)))
    monkeypatch.setattr(jax_engine, "sample", lambda *_: (np.full(4, next(script)), np.full(4, -1.0)))
    # A stop string in the prompt is not a stop.
    (completion,) = generate(make_engine(qwen3), [tokenizer.encode("</search>")], 50, stop=("</search>",))
    assert completion.tokens == (padding_id, *tokenizer.encode(kept))
    assert (completion.finish, len(completion.logprobs)) == (finish, len(completion.tokens))


@pytest.mark.parametrize("temperature", [0.6, 1.0])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "lora_rank", "tolerance"),
    [("float32", "float32", 0, 1e-5), ("float32", "bfloat16", 4, 0.02), ("bfloat16", "bfloat16", 0, 0.05)],
)
def test_pitfall_15_engine_and_trainer_agree(qwen3, temperature, dtype, cache_dtype, lora_rank, tolerance):
    spec, weights = load(qwen3)
    spec = replace(spec, dtype=dtype, lora_rank=lora_rank, lora_scale=2.0)
    trainer = Trainer(
        spec, weights, make_mesh(1, 1, 1), LossSettings(), UpdateSettings(128, 1, 32, temperature), tiny.optimizer(1e-2)
    )
    engine, prompt = JaxEngine(spec, Tokenizer(qwen3), 200, 4, cache_dtype), random_tokens(70)
    for version in range(2):  # The second round is on trained weights.
        engine.load(trainer.weights, version)
        completions = generate(engine, [prompt] * 4, sampling=Sampling(temperature))
        spans = [Span(Author.POLICY, "", c.tokens, c.logprobs) for c in completions]
        examples = [replace(example_of(prompt, [span]), advantage=1.0, rl_weight=0.02) for span in spans]
        assert trainer.step([examples])["logprob_gap"] < tolerance


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.5), Sampling(top_k=5), Sampling(0.8, 0.7, 20), Sampling(top_p=0.6)]
)
def test_draws_follow_the_distribution_that_transformers_defines(sampling):
    draws, rng = 40_000, np.random.default_rng(0)
    logits = rng.normal(size=(2, 47)).astype(np.float32) * 1.5
    scores = torch.tensor(logits) / sampling.temperature
    untruncated = scores.log_softmax(-1)[1].numpy()
    if sampling.top_k:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    expected = transformers.TopPLogitsWarper(sampling.top_p)(None, scores).softmax(-1)[1].numpy()

    uniforms = rng.random((draws, 2), np.float32)
    uniforms[:2] = [[0, 0], [1 - 2**-24] * 2]
    tokens, logprobs = jax.device_get(sample(logits, np.ones(draws, np.int32), uniforms, None, sampling))
    assert expected[tokens].min() > 0
    np.testing.assert_allclose(np.bincount(tokens, minlength=47) / draws, expected, atol=0.01)
    np.testing.assert_allclose(logprobs, untruncated[tokens], atol=1e-5)


@pytest.mark.parametrize("wide_block", [32, 1024])
def test_an_accelerators_static_loop_draws_the_same_tokens(qwen3, monkeypatch, wide_block):
    prompts = [random_tokens(length, length) for length in (1, 20, 31, 64, 150)]
    monkeypatch.setattr(cached_model, "has_static_loops", lambda _: False)
    cached_model.decode_programs.cache_clear()
    expected = generate(make_engine(qwen3, concurrency=2), prompts, sampling=Sampling(0.8))
    monkeypatch.setattr(cached_model, "has_static_loops", lambda _: True)
    monkeypatch.setattr(cached_model, "WIDE_BLOCK", wide_block)
    cached_model.decode_programs.cache_clear()
    found = generate(make_engine(qwen3, concurrency=2), prompts, sampling=Sampling(0.8))
    cached_model.decode_programs.cache_clear()
    for completion, reference in zip(found, expected, strict=True):
        assert completion.tokens == reference.tokens
        np.testing.assert_allclose(completion.logprobs, reference.logprobs, atol=1e-5)


@pytest.mark.parametrize(("kind", "devices"), [("qwen3", 4), ("qwen3_moe", 1), ("qwen3_moe", 4)])
def test_experts_and_rows_split_over_devices_match_transformers(tmp_path, kind, devices):
    folder = tiny.save_model(tmp_path, kind)  # Its 2 key-value heads leave 4 devices to split the rows too.
    spec = ModelSpec(stored_architecture(folder), "float32")
    engine = JaxEngine(spec, Tokenizer(folder), 200, 2, "float32")
    engine.load(load_weights(folder, spec.architecture, make_mesh(1, devices, 1)), 0)
    prompts, model = [random_tokens(length, length) for length in (5, 70, 90)], tiny.torch_model(folder)
    for prompt, completion in zip(prompts, generate(engine, prompts, sampling=Sampling()), strict=True):
        np.testing.assert_allclose(completion.logprobs, expected_logprobs(model, prompt, completion.tokens), atol=1e-4)
