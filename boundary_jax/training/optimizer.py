"""The optimiser, with its clipping and its learning-rate schedule, is one optax transform."""

from collections.abc import Sequence

import jax.numpy as jnp
import optax

from boundary_jax.training.settings import OptimizerSettings


def adamw(settings: OptimizerSettings, schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(settings.max_grad_norm),
        optax.adamw(schedule, settings.beta1, settings.beta2, weight_decay=settings.weight_decay),
    )


def warmup_schedule(settings: OptimizerSettings, updates_per_step: int) -> optax.Schedule:
    """The rate rises linearly for `warmup_steps` steps. All the updates of one step share it."""
    warmup = max(1, settings.warmup_steps)
    return lambda count: settings.learning_rate * jnp.minimum(1, (count // updates_per_step + 1) / warmup)


def listed_schedule(rates: Sequence[float]) -> optax.Schedule:
    return lambda count: jnp.array(rates, jnp.float32)[count]


def adam_state(state: optax.OptState) -> optax.ScaleByAdamState:
    return optax.tree.get(state, optax.ScaleByAdamState.__name__)
