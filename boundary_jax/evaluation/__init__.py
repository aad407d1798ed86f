"""This package evaluates an agent, and computes metrics over rollouts."""
