"""The sharded update accumulates gradients over packed micro-batches, and then applies any optax transform."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from boundary_jax.model.decoder import Decoder, ModelSpec
from boundary_jax.model.sharding import replicated, row_devices, row_sharding, split_rows, to_devices, to_host
from boundary_jax.model.weights import Weights, bind, compute_dtype, new_adapters, trainable_shapes, without_lora
from boundary_jax.training.head import chunked_logprobs, frozen_head_logprobs
from boundary_jax.training.loss import PerTerm, policy_loss
from boundary_jax.training.packing import Example, Rows, pack, shortened
from boundary_jax.training.reweighting import weigh_by_entropy, weigh_pairs
from boundary_jax.training.settings import LossSettings

_MEANS_OVER_TOKENS = ("logprob_gap", "entropy", "clip_rate")
# An example of just over half a row often has it to itself, so such rows run at shorter lengths.
_SHORT_SHARES, _WORTH_MORE_SHAPES, _ALIGNMENT = (0.9, 0.8, 0.7, 0.6), 512, 64


@dataclass(frozen=True)
class UpdateSettings:
    row_tokens: int
    rows_per_device: int = 1
    head_chunk: int = 256
    temperature: float = 1.0  # It must be the sampler's, so that both take log-probs of one distribution.

    @property
    def padded_row_tokens(self) -> int:
        return math.ceil(self.row_tokens / self.head_chunk) * self.head_chunk


class TrainState(NamedTuple):
    """Training changes the float32 master weights (with LoRA, only the adapters) and the optimiser's state."""

    trainable: Weights
    optimizer: optax.OptState


def update_programs(
    spec: ModelSpec, mesh: Mesh, loss: LossSettings, settings: UpdateSettings, optimizer: optax.GradientTransformation
) -> tuple[Any, Any, Any, Any]:
    """Returns jitted programs that start the optimiser, zero a gradient, add a micro-batch to it, and apply it."""
    shapes, whole = trainable_shapes(spec, mesh), replicated(mesh)
    shardings: Any = {name: like.sharding for name, like in shapes.items()}
    # What the optimiser keeps under a weight's name is split as that weight is.
    moments = jax.tree.map_with_path(
        lambda path, _: shardings.get(getattr(path[-1], "key", None), whole), jax.eval_shape(optimizer.init, shapes)
    )

    head = frozen_head_logprobs if spec.lora_rank and not loss.entropy else chunked_logprobs

    def accumulate(
        gradient: Weights, trainable: Weights, frozen: Weights, rows: Rows, old: PerTerm, on_policy: bool, ref: PerTerm
    ) -> tuple[Weights, dict[str, Array]]:
        def objective(trainable: Weights) -> tuple[Array, dict[str, Array]]:
            logprob, entropy = _logprobs_and_entropy(spec, settings, frozen | trainable, rows, head)
            old_logprob = jnp.where(on_policy, jax.lax.stop_gradient(logprob), old)
            return policy_loss(logprob, entropy, old_logprob, ref, rows.terms, loss)

        part, sums = jax.grad(objective, has_aux=True)(trainable)
        return jax.tree.map(jnp.add, gradient, part), sums

    def apply(state: TrainState, gradient: Weights) -> tuple[TrainState, Float[Array, ""]]:
        norm = optax.tree.norm(gradient)
        updates, optimizer_state = optimizer.update(gradient, state.optimizer, state.trainable)
        updated = TrainState(optax.tree.add(state.trainable, updates), optimizer_state)
        return optax.tree.where(jnp.isfinite(norm), updated, state), norm

    return (
        jax.jit(optimizer.init, out_shardings=moments),
        jax.jit(optax.tree.zeros_like, out_shardings=shardings),
        jax.jit(accumulate, donate_argnums=0, out_shardings=(shardings, whole)),
        jax.jit(apply, donate_argnums=0, out_shardings=(TrainState(shardings, moments), whole)),
    )


def micro_batches(examples: Sequence[Example], settings: UpdateSettings, devices: int) -> list[Rows]:
    batches = pack(examples, settings.padded_row_tokens, settings.rows_per_device * devices, devices)
    for share in _SHORT_SHARES if settings.row_tokens >= _WORTH_MORE_SHAPES else ():
        length = math.ceil(share * settings.row_tokens / _ALIGNMENT) * _ALIGNMENT
        batches = [shortened(rows, length) for rows in batches]
    return batches


def needs_old_policy(rows: Rows) -> bool:
    """The probability ratio only multiplies advantages, so rows of flat rollouts have the same gradient without it."""
    return bool(rows.terms.advantage.any() or not rows.terms.rl_weight.any())


class Trainer:
    def __init__(
        self,
        spec: ModelSpec,
        start: Weights,
        mesh: Mesh,
        loss: LossSettings,
        settings: UpdateSettings,
        optimizer: optax.GradientTransformation,
        seed: int = 0,
    ) -> None:
        """The trainer takes ownership of `start`, which is also the reference policy of the KL term and of DPO."""
        self._spec, self._mesh, self._loss, self._settings = spec, mesh, loss, settings
        self._frozen = start if spec.lora_rank else {}
        self._reference = self._frozen
        if (loss.kl or loss.dpo_beta) and not spec.lora_rank:
            self._reference = {name: jnp.array(weight, compute_dtype(name, spec)) for name, weight in start.items()}
        trainable = new_adapters(spec, seed, mesh) if spec.lora_rank else start
        begin, self._zeros, self._accumulate, self._apply = update_programs(spec, mesh, loss, settings, optimizer)
        self.state = TrainState(trainable, begin(trainable))

    @property
    def weights(self) -> Weights:
        """The weights are valid until the next update, which reuses their memory."""
        return self._frozen | self.state.trainable

    def step(self, minibatches: Sequence[Sequence[Example]]) -> dict[str, float]:
        """Makes one update per mini-batch. An update that is not finite changes nothing, and is counted."""
        packed = [self.pack(examples) for examples in minibatches]
        # Only later mini-batches need a pass for the old policy: the first one runs on it.
        olds = [
            [self.logprobs(rows) if number and needs_old_policy(rows) else None for rows in batches]
            for number, batches in enumerate(packed)
        ]
        totals: dict[str, float] = defaultdict(float)
        for batches, old in zip(packed, olds, strict=True):
            gradient, sums = self.gradient(batches, old)
            self.state, norm = self._apply(self.state, gradient)
            del gradient  # Otherwise it would still take memory when the next one is allocated.
            for name, value in (sums | {"grad_norm": float(norm)}).items():
                totals[name] += value
            totals["skipped_updates"] += not math.isfinite(norm)
        divisors = dict.fromkeys(_MEANS_OVER_TOKENS, max(1, totals.pop("sampled"))) | {"skipped_updates": 1}
        return {
            **{name: total / divisors.get(name, len(packed)) for name, total in totals.items()},
            "tokens/trained": sum(len(example.tokens) for examples in minibatches for example in examples),
            "tokens/computed": sum(rows.tokens.size for batches in packed for rows in batches),
        }

    def pack(self, examples: Sequence[Example]) -> list[Rows]:
        """Returns a mini-batch's micro-batches. AEPO's advantages take their entropies from the present weights."""
        batches = micro_batches(examples, self._settings, row_devices(self._mesh))
        if self._loss.entropy_advantage:
            entropies = [self._forward(self._spec, self.weights, rows)[1] for rows in batches]
            batches = weigh_by_entropy(batches, to_host(entropies), self._loss.entropy_advantage)
        return batches

    def logprobs(self, rows: Rows) -> PerTerm:
        return self._forward(self._spec, self.weights, rows)[0]

    def gradient(
        self, batches: Sequence[Rows], old: Sequence[PerTerm | None] | None = None
    ) -> tuple[Weights, dict[str, float]]:
        """Returns a mini-batch's gradient and metric sums. Where `old` has none, the old policy is the current one."""
        if self._loss.dpo_beta:
            paired = {index: rows for index, rows in enumerate(batches) if rows.terms.supervised_weight.any()}
            log_ratios = {n: self.logprobs(rows) - self._reference_logprobs(rows) for n, rows in paired.items()}
            batches, preference_loss = weigh_pairs(batches, to_host(log_ratios), self._loss.dpo_beta)
        gradient, sums = self._zeros(self.state.trainable), []
        for rows, old_logprobs in zip(batches, old or [None] * len(batches), strict=True):
            on_device = to_devices(rows, row_sharding(self._mesh))
            unused = on_device.terms.advantage  # It stands in, unread, for log-probs that are not needed.
            reference = self._reference_logprobs(rows) if self._loss.kl else unused
            fixed = (unused if old_logprobs is None else old_logprobs, old_logprobs is None, reference)
            gradient, part = self._accumulate(gradient, self.state.trainable, self._frozen, on_device, *fixed)
            sums.append(part)
        sums = jax.device_get(sums)
        totals = {name: float(np.sum([part[name] for part in sums])) for name in sums[0]}
        if self._loss.dpo_beta:  # The weighted log-probs have DPO's gradient, but not its value.
            totals["loss"] += preference_loss - totals["supervised_loss"]
            totals["supervised_loss"] = preference_loss
        return gradient, totals

    def _reference_logprobs(self, rows: Rows) -> PerTerm:
        return self._forward(without_lora(self._spec), self._reference, rows)[0]

    def _forward(self, spec: ModelSpec, weights: Weights, rows: Rows) -> tuple[PerTerm, PerTerm]:
        return compiled_forward(spec, self._settings, weights, to_devices(rows, row_sharding(self._mesh)))


def _logprobs_and_entropy(
    spec: ModelSpec, settings: UpdateSettings, weights: Weights, rows: Rows, head: Callable = chunked_logprobs
) -> tuple[PerTerm, PerTerm]:
    """Returns the log-prob of each term's token, and the entropy of the distribution that it came from."""
    model = bind(Decoder, spec, weights)
    hidden = model(jnp.asarray(rows.tokens), jnp.asarray(rows.positions), jnp.asarray(rows.ends))
    hidden = split_rows(jnp.take_along_axis(hidden, rows.logit_indices[..., None], axis=1))
    both = head(settings.head_chunk, settings.temperature, hidden, model.head, rows.labels, rows.counts.max())
    both = split_rows(jnp.take_along_axis(both, rows.terms.label_index[..., None], axis=1))
    return both[..., 0], both[..., 1]


compiled_forward = jax.jit(_logprobs_and_entropy, static_argnums=(0, 1))
