import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.huggingface import load_weights, stored_architecture
from boundary_jax.model.sharding import make_mesh
from boundary_jax.rewards.method import Signal, Target
from boundary_jax.training import update
from boundary_jax.training.examples import minibatches
from boundary_jax.training.loss import clipped_surrogate, policy_loss
from boundary_jax.training.packing import Example, Terms, pack
from boundary_jax.training.settings import LossSettings
from boundary_jax.training.update import Trainer, UpdateSettings
from boundary_jax.trajectory import Author, Group, Outcome, Question, Span, Trajectory, variant_name
from tests import reference, tiny

PLAIN = LossSettings()
EVERYTHING = LossSettings(clip_low=0.1, clip_high=0.28, dual_clip=1.2, kl=0.3, entropy=0.2)


def prompt_of(question, variant):
    return (1, 2, 3 + (variant == "search"), *range(int(question.id) + 10, int(question.id) + 16))


def batch():
    """Rollouts that share prefixes, repeat each other, have equal rewards, or are only targets."""
    rng = np.random.default_rng(0)

    def span(author):
        tokens = tuple(rng.integers(0, tiny.VOCAB_SIZE, rng.integers(3, 12)).tolist())
        return Span(author, "", tokens, tuple(rng.normal(-7, 1, len(tokens))) if author is Author.POLICY else ())

    def group(index, search=True):
        question, searched = Question(str(index), "", ("",)), (span(Author.POLICY), span(Author.SEARCH))
        twin = (*searched, span(Author.POLICY))
        # The last one writes, as its own, what the others were shown.
        forged = (searched[0], replace(searched[1], author=Author.POLICY, logprobs=(-7,) * len(searched[1].tokens)))
        responses = [twin, (span(Author.POLICY),), (*searched, span(Author.POLICY)), twin, forged]
        outcome, prompt = Outcome(None, False, False, 0), prompt_of(question, variant_name(search))
        return Group(index, question, search, tuple(Trajectory(outcome, spans, prompt) for spans in responses))

    return [group(0), group(1), group(2), group(3), group(0, False), group(2, False)], [
        Signal([1, 0, 0.5, 1, -1]),
        Signal([0.5] * 5, targets=[Target(2, 0.3, True, rejected=1)]),
        Signal([0, 1, 2, 2, 0]),
        Signal([0, 0, 0, 0, 1], targets=[Target(4, 0.3, True)]),
        Signal([1, 0, 0, 1, 0], reinforce=False, targets=[Target(0, 0.3, False, rejected=4)]),
        Signal([0, 1, 0, 0, 0], reinforce=False, targets=[Target(1, 0.3, True, rejected=0)]),
    ]


def make_trainer(folder, loss, mesh=(1, 1, 1), row_tokens=64, rows=1, temperature=1.0, learning_rate=1e-3, **model):
    spec, mesh = replace(ModelSpec(stored_architecture(folder), "float32"), **model), make_mesh(*mesh)
    settings = UpdateSettings(row_tokens, rows, head_chunk=8, temperature=temperature)
    return Trainer(
        spec, load_weights(folder, spec.architecture, mesh), mesh, loss, settings, tiny.optimizer(learning_rate)
    )


def move_weights(trainer, seed):
    rng = np.random.default_rng(seed)
    moved = {
        name: jax.device_put(weight + 0.02 * rng.normal(size=weight.shape).astype(np.float32), weight.sharding)
        for name, weight in trainer.state.trainable.items()
    }
    trainer.state = trainer.state._replace(trainable=moved)


def assert_same_gradient(gradient, expected):
    for name, part in gradient.items():
        assert np.abs(expected[name]).max() > 0, name
        np.testing.assert_allclose(part, expected[name], atol=2e-4 * np.abs(expected[name]).max(), err_msg=name)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (PLAIN, {}),
        (PLAIN, {"row_tokens": 512, "remat": False}),
        (PLAIN, {"mesh": (1, 2, 2), "remat": False, "saved": ("gate",)}),
        (replace(PLAIN, aggregation="sequence", importance_cap=0.0), {"rows": 3, "temperature": 0.6}),
        (EVERYTHING, {"row_tokens": 48}),
        (EVERYTHING, {"row_tokens": 200, "rows": 2, "lora_rank": 4}),
        (EVERYTHING, {"mesh": (4, 1, 1)}),
        (EVERYTHING, {"mesh": (1, 2, 2)}),
        (PLAIN, {"mesh": (1, 2, 2), "attention": "xla"}),
        (PLAIN, {"mesh": (1, 1, 4), "lora_rank": 4}),
        (replace(EVERYTHING, entropy=0.0), {"row_tokens": 512, "lora_rank": 4, "temperature": 0.6}),
        (replace(PLAIN, ratio="sequence", aggregation="sequence", clip_low=0.02, clip_high=0.03), {"row_tokens": 96}),
        (replace(PLAIN, entropy_advantage=0.2, clip_keeps_gradient=True), {"mesh": (2, 1, 1)}),
        (replace(PLAIN, dpo_beta=5.0), {"row_tokens": 48}),
    ],
)
def test_pitfall_13_loss_and_gradient_equal_the_reference_however_they_are_split(qwen3, loss, options):
    trainer, (groups, signals) = make_trainer(qwen3, loss, **options), batch()
    (examples,) = minibatches(groups, signals, 4, loss, prompt_of)
    batches, start = trainer.pack(examples), reference.as_torch(trainer.weights)
    move_weights(trainer, seed=1)
    old_weights, old = reference.as_torch(trainer.weights), [trainer.logprobs(rows) for rows in batches]
    model, temperature = tiny.torch_model(qwen3), options.get("temperature", 1.0)

    for old_logprobs in (None, old):  # On-policy, then after the weights have moved on.
        weights = reference.as_torch(trainer.weights)
        expected = reference.loss(model, weights, old_weights, start, groups, signals, loss, prompt_of, temperature)
        expected.backward()
        gradient, sums = trainer.gradient(batches, old_logprobs)
        assert sums["loss"] == pytest.approx(expected.item(), abs=2e-5)
        assert (sums["clip_rate"] > 0) == (old_logprobs is not None)
        assert_same_gradient(gradient, {name: weights[name].grad.numpy() for name in gradient})
        move_weights(trainer, seed=2)


@pytest.mark.parametrize(
    ("backend", "options"), [("cpu", {"remat": False}), ("cpu", {"mesh": (1, 2, 2), "lora_rank": 4}), ("tpu", {})]
)
def test_the_gradient_of_a_mixture_of_experts_equals_the_reference(tmp_path, monkeypatch, backend, options):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)  # A TPU's path is `ragged_dot`.
    folder, (groups, signals) = tiny.save_model(tmp_path, "qwen3_moe", norm_topk_prob=True), batch()
    trainer = make_trainer(folder, PLAIN, **options)
    move_weights(trainer, seed=1)
    (examples,), weights = minibatches(groups, signals, 4, PLAIN, prompt_of), reference.as_torch(trainer.weights)
    reference.loss(tiny.torch_model(folder), weights, weights, weights, groups, signals, PLAIN, prompt_of).backward()
    gradient, _ = trainer.gradient(trainer.pack(examples))
    assert_same_gradient(gradient, {name: weights[name].grad.numpy() for name in gradient})


def test_flat_rollouts_skip_the_old_policy_and_the_update_stays_the_same(qwen3, monkeypatch):
    def step():
        trainer, passes = make_trainer(qwen3, EVERYTHING, (2, 1, 1), row_tokens=40, learning_rate=1e-2), []
        monkeypatch.setattr(trainer, "logprobs", lambda rows: passes.append(1) or Trainer.logprobs(trainer, rows))
        first, second = minibatches(*batch(), 2, EVERYTHING, prompt_of)
        trainer.step([second, first])
        return trainer.weights, len(passes)

    found, fewer = step()
    monkeypatch.setattr(update, "needs_old_policy", lambda rows: True)
    expected, every = step()
    assert 0 < fewer < every
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_step_of_two_updates_equals_adamw_on_the_reference(qwen3, monkeypatch):
    trainer, (groups, signals) = make_trainer(qwen3, PLAIN, learning_rate=1e-2), batch()
    model, weights, old = tiny.torch_model(qwen3), *(reference.as_torch(trainer.weights) for _ in range(2))
    optimizer = torch.optim.AdamW(weights.values(), lr=1e-2, weight_decay=0.01)
    for questions in ((0, 1), (2, 3)):
        part = [(group, signal) for group, signal in zip(groups, signals, strict=True) if group.index in questions]
        optimizer.zero_grad()
        reference.loss(model, weights, old, old, *zip(*part, strict=True), PLAIN, prompt_of).backward()
        assert torch.nn.utils.clip_grad_norm_(weights.values(), 1.0) > 1
        optimizer.step()

    passes, logprobs = [], trainer.logprobs
    monkeypatch.setattr(trainer, "logprobs", lambda rows: passes.append(rows) or logprobs(rows))
    first, second = minibatches(groups, signals, 2, PLAIN, prompt_of)
    donated = trainer.weights["norm.weight"]
    trainer.step([first, second])
    assert len(passes) == len(trainer.pack(second))
    assert donated.is_deleted()
    for name, weight in trainer.weights.items():
        # Adam turns the rounding in a gradient near zero into a visible step, so compare the mean.
        assert np.abs(weight - weights[name].detach().numpy()).mean() < 2e-6, name


def test_the_clip_worked_by_hand():
    ratio, advantage = jnp.array([[0.5, 1.5, 0.5, 1.5, 9.0]]), jnp.array([[2.0, 2.0, -2.0, -2.0, -2.0]])
    loss = clipped_surrogate(ratio, advantage, LossSettings(clip_low=0.2, clip_high=0.28, dual_clip=3.0))
    np.testing.assert_allclose(loss, [[-1.0, -2.56, 1.6, 3.0, 6.0]], rtol=1e-6)


def test_pitfall_06_passages_have_no_loss_terms_and_unused_entries_change_nothing(qwen3):
    groups, _ = batch()
    group = replace(groups[0], trajectories=groups[0].trajectories[:4])
    (examples,) = minibatches([group], [Signal([1, 0, 0.5, 1])], 1, EVERYTHING, prompt_of)
    (rows,) = pack(examples, 128, 1)
    used = rows.terms.rl_weight != 0
    written = [t for rollout in group.trajectories for s in rollout.spans if s.logprobs for t in s.tokens]
    assert sorted(rows.labels[0, rows.terms.label_index[used]]) == sorted(written)

    def evaluate(elsewhere):
        logprob, entropy, old, start = (jnp.where(used, x, elsewhere) for x in (-6.0, 2.0, -6.1, -5.5))
        return jax.value_and_grad(policy_loss, has_aux=True)(logprob, entropy, old, start, rows.terms, EVERYTHING)

    for elsewhere in (-300.0, 300.0, np.nan):
        jax.tree.map(np.testing.assert_array_equal, evaluate(elsewhere), evaluate(0.0))


@pytest.mark.parametrize("advantage", [-1.0, 0.0, 1.0])
@pytest.mark.parametrize("settings", [PLAIN, EVERYTHING])
def test_pitfall_12_extreme_log_ratios_give_finite_gradients(advantage, settings):
    logprob, other = jnp.array([[-200.0, 0.0, np.nan]]), jnp.array([[0.0, -200.0, np.nan]])
    weight = np.array([[1.0, 1.0, 0.0]])
    terms = Terms(
        np.zeros((1, 3), int), advantage * weight, weight, 0 * weight, np.asarray(logprob), np.zeros((1, 3), int)
    )
    (loss, _), gradient = jax.value_and_grad(policy_loss, has_aux=True)(logprob, other, other, other, terms, settings)
    assert np.isfinite(loss)
    assert np.isfinite(gradient).all()


def test_pitfall_12_a_non_finite_step_changes_nothing(qwen3):
    trainer = make_trainer(qwen3, PLAIN)
    (examples,) = minibatches(*batch(), 4, PLAIN, prompt_of)
    assert trainer.step([examples])["skipped_updates"] == 0
    before = jax.tree.map(np.array, trainer.state)
    assert trainer.step([[replace(examples[0], advantage=np.nan), *examples[1:]]])["skipped_updates"] == 1
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(trainer.state), before)


def test_pitfall_14_flat_groups_are_skipped_only_without_kl_and_entropy():
    """That skipping leaves the gradient alone is part of the comparison with the reference."""
    groups, signals = batch()

    def reinforced(loss):
        return sum(example.rl_weight > 0 for example in minibatches(groups, signals, 4, loss, prompt_of)[0])

    assert reinforced(PLAIN) == 14  # One flat group, and one rollout at its group's mean.
    assert reinforced(replace(PLAIN, kl=0.001)) == reinforced(replace(PLAIN, entropy=0.001)) == 20


def test_pitfall_14_a_fully_flat_batch_has_no_gradient_and_still_reports_the_gap(qwen3):
    groups = batch()[0][:2]
    metrics = make_trainer(qwen3, PLAIN).step(minibatches(groups, [Signal([1] * 5)] * 2, 4, PLAIN, prompt_of))
    assert (metrics["loss"], metrics["grad_norm"], metrics["skipped_updates"]) == (0, 0, 0)
    assert metrics["logprob_gap"] > 0


def test_keeping_a_share_of_the_flat_rollouts_has_no_bias():
    """The gradient is linear in the examples' weights, so it is enough that those have no bias."""

    def weights(share, seed):
        (examples,) = minibatches(*batch(), 4, replace(EVERYTHING, flat_share=share), prompt_of, str(seed))
        return np.bincount([max(0, e.sequence_id) for e in examples], [e.rl_weight for e in examples], minlength=21)

    exact, drawn = weights(1.0, 0), np.array([weights(0.25, seed) for seed in range(1000)])
    assert np.count_nonzero(drawn.min(0)[1:] == 0) >= 5  # The flat group.
    np.testing.assert_allclose(drawn.mean(0), exact, rtol=0.2)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_start_has_no_kl_from_itself_in_bfloat16(qwen3, lora_rank):
    trainer = make_trainer(qwen3, EVERYTHING, dtype="bfloat16", lora_rank=lora_rank)
    assert trainer.step(minibatches(*batch(), 4, EVERYTHING, prompt_of))["kl"] < 1e-4


@pytest.mark.parametrize(("lora_rank", "remat", "rows"), [(0, False, 1), (0, True, 2), (1, False, 1), (4, False, 2)])
def test_the_gradient_in_bfloat16_is_close_to_that_in_float32(qwen3, lora_rank, remat, rows):
    def gradient(dtype):
        trainer = make_trainer(
            qwen3, EVERYTHING, row_tokens=160, rows=rows, dtype=dtype, lora_rank=lora_rank, remat=remat
        )
        move_weights(trainer, 0)
        return trainer.gradient(trainer.pack(minibatches(*batch(), 4, EVERYTHING, prompt_of)[0]))[0]

    exact = gradient("float32")
    for name, part in gradient("bfloat16").items():
        assert np.linalg.norm(part - exact[name]) < 0.1 * np.linalg.norm(exact[name]), name


def test_pitfall_16_small_updates_add_up_under_bfloat16(qwen3):
    examples = minibatches(*batch(), 1, PLAIN, prompt_of)[0]

    def distance(dtype):
        trainer = make_trainer(qwen3, PLAIN, row_tokens=128, learning_rate=1e-6, dtype=dtype)
        start = np.array(trainer.weights["layers.mlp.up_proj.weight"])
        for _ in range(100):
            trainer.step([examples])
        return np.abs(trainer.weights["layers.mlp.up_proj.weight"] - start).mean()

    exact = distance("float32")
    assert exact == pytest.approx(100 * 1e-6, rel=0.1)
    assert distance("bfloat16") == pytest.approx(exact, rel=0.02)


def test_pitfall_17_the_compiled_update_holds_no_tokens_by_vocabulary_buffer(tmp_path):
    vocab, row_tokens = 20_000, 512
    trainer = make_trainer(tiny.save_model(tmp_path, "qwen3", vocab_size=vocab), EVERYTHING, row_tokens=row_tokens)
    (rows,) = trainer.pack(minibatches(*batch(), 4, EVERYTHING, prompt_of)[0][:5])
    per_term, weights = rows.terms.advantage, trainer.weights
    compiled = trainer._accumulate.lower(weights, weights, {}, rows, per_term, True, per_term).compile()
    shapes = re.findall(r"\w+\[([\d,]+)\]", compiled.as_text())
    assert max(np.prod([int(size) for size in shape.split(",")]) for shape in set(shapes)) == vocab * 48
    assert compiled.memory_analysis().temp_size_in_bytes < row_tokens * vocab * 4


def example(tokens, first_scored=1):
    scored = np.arange(first_scored, len(tokens))
    return Example(
        np.array(tokens, np.int32), np.arange(len(tokens)) >= first_scored, np.zeros(len(scored)), rl_weight=1.0
    )


def test_a_row_that_is_mostly_padding_runs_at_a_shorter_length(qwen3):
    examples = [Example(np.full(n, n, np.int32), np.arange(n) == n - 1, np.zeros(1)) for n in (449, 385, 321, 320)]
    packed = make_trainer(qwen3, PLAIN, row_tokens=512).pack(examples)
    assert [rows.tokens.size for rows in packed] == [512, 448, 384, 320]


def test_identical_examples_and_shared_prefixes_are_stored_once():
    (rows,) = pack([example([1, 2, 3]), example([1, 2, 4, 5]), example([6, 7]), example([1, 2, 3])], 9, 1)
    assert rows.tokens[0].tolist() == [1, 2, 3, 4, 5, 6, 7, 0, 0]
    assert rows.positions[0, :7].tolist() == [0, 1, 2, 2, 3, 0, 1]
    assert rows.ends[0].tolist() == [5, 5, 3, 5, 5, 7, 7, 8, 9]
    assert rows.logit_indices[0, : rows.counts[0]].tolist() == [0, 1, 1, 3, 5]
    assert rows.terms.rl_weight.sum() == 2 + 3 + 1 + 2


@pytest.mark.parametrize("seed", range(20))
def test_every_term_of_a_random_packing_sees_exactly_its_own_prefix(seed):
    rng = np.random.default_rng(seed)
    examples = [example([9, *rng.integers(0, 3, rng.integers(1, 12)) * 255]) for _ in range(rng.integers(1, 200))]
    seen = []
    for rows in pack(examples, int(rng.integers(12, 60)), 2):
        for row, term in zip(*np.nonzero(rows.terms.rl_weight), strict=True):
            source, label = (
                array[row, rows.terms.label_index[row, term]] for array in (rows.logit_indices, rows.labels)
            )
            visible = np.flatnonzero(rows.ends[row, : source + 1] > source)
            assert rows.positions[row, visible].tolist() == list(range(len(visible)))
            seen.append((*rows.tokens[row, visible], label))
    assert sorted(seen) == sorted(tuple(e.tokens[: place + 1]) for e in examples for place in e.loss_mask.nonzero()[0])
