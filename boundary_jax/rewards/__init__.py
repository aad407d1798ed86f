"""Rewards, advantages and boundary labels are pure functions. This package imports no JAX and does no I/O."""
