"""This package turns rollouts into examples, packs them, updates the weights and saves checkpoints."""
