"""Each file here is one published system, written on the seams that a user's own method has. See docs/baselines.md."""
