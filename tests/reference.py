"""The update, written plainly on transformers: one rollout at a time, with dense logits and no shortcuts."""

import numpy as np
import torch

from boundary_jax.trajectory import Author, variant_name


def as_torch(weights):
    return {name: torch.tensor(np.asarray(weight), requires_grad=True) for name, weight in weights.items()}


def token_scores(model, weights, prompt, spans, temperature):
    """The log-prob and entropy at each token of the policy. LoRA has a scale of 1."""
    parameters = {}
    for name, weight in weights.items():
        stem = name.removesuffix(".weight")
        if f"{stem}.lora_a" in weights:
            weight = weight + weights[f"{stem}.lora_b"] @ weights[f"{stem}.lora_a"]
        if name.startswith("layers.") and "lora" not in name:
            parameters |= {f"model.layers.{i}.{name[len('layers.') :]}": part for i, part in enumerate(weight)}
        elif "lora" not in name:
            parameters[name if name == "lm_head.weight" else f"model.{name}"] = weight
    tokens = torch.tensor([*prompt, *(token for span in spans for token in span.tokens)])
    mine = torch.tensor([False] * len(prompt) + [s.author is Author.POLICY for s in spans for _ in s.tokens])
    logits = torch.func.functional_call(model, parameters, tokens[None]).logits[0, :-1]
    table = (logits / temperature).log_softmax(-1)[mine[1:]]
    return table.gather(1, tokens[mine][:, None])[:, 0], -(table.exp() * table).sum(-1)


def loss(model, weights, old_weights, start_weights, groups, signals, settings, prompt_of, temperature=1.0):
    """The loss of one mini-batch."""

    def scores(weights, trajectory, prompt=None):
        return token_scores(model, weights, prompt or trajectory.prompt, trajectory.spans, temperature)

    rollouts = []
    for group, signal in zip(groups, signals, strict=True):
        rewards = np.array(signal.rewards, np.float64)
        if signal.reinforce:
            rollouts += zip(group.trajectories, (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6), strict=True)
    # The rows are packed, and AEPO's entropies taken, at the weights that the trainer starts from.
    starts = [[part.detach() for part in scores(start_weights, trajectory)] for trajectory, _ in rollouts]
    entropies = torch.cat([entropy for _, entropy in starts])

    rollout_losses = []
    for (trajectory, advantage), (start, start_entropy) in zip(rollouts, starts, strict=True):
        (logprob, entropy), old = scores(weights, trajectory), scores(old_weights, trajectory)[0].detach()
        ratio = (logprob - old).exp() if settings.ratio == "token" else (logprob - old).mean().exp()
        scaled = advantage * (1 + settings.entropy_advantage * (start_entropy - entropies.mean()) / entropies.std())
        clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
        if settings.clip_keeps_gradient:
            clipped = torch.where(ratio > 1 + settings.clip_high, clipped * ratio / ratio.detach(), clipped)
        per_token = -torch.minimum(ratio * scaled, clipped * scaled)
        if settings.dual_clip and advantage < 0:
            per_token = per_token.clamp(max=settings.dual_clip * scaled.abs())
        if settings.importance_cap:
            sampler = torch.tensor([value for span in trajectory.spans for value in span.logprobs])
            per_token = per_token * (old - sampler).exp().clamp(max=settings.importance_cap)
        kl = ((start - logprob).exp() - (start - logprob) - 1).clamp(max=10)
        rollout_losses.append(per_token + settings.kl * kl - settings.entropy * entropy)

    def gain(*rollout):
        return (scores(weights, *rollout)[0] - scores(start_weights, *rollout)[0].detach()).mean()

    target_losses = []
    for group, signal in zip(groups, signals, strict=True):
        for target in signal.targets:
            chosen = (group.trajectories[target.rollout], prompt_of(group.question, variant_name(target.variant)))
            if not settings.dpo_beta:
                target_losses.append(-target.weight * scores(weights, *chosen)[0].mean())
            elif target.rejected is not None:
                (searched,) = [other for other in groups if other.index == group.index and other.search_enabled]
                margin = gain(*chosen) - gain(searched.trajectories[target.rejected])
                target_losses.append(-target.weight * torch.nn.functional.logsigmoid(settings.dpo_beta * margin))

    if settings.aggregation == "token":
        total = torch.cat(rollout_losses).mean()
    else:
        total = torch.stack([per_token.mean() for per_token in rollout_losses]).mean()
    return total + (torch.stack(target_losses).mean() if target_losses else 0)
