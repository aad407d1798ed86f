"""A layout divides a node's GPUs between the trainer and the rollouts. launch/node.sh and `plan` both follow it."""

# These are the trainer's and the SGLang servers' shares of a GPU's memory. The rest is for CUDA and scratch space.
MEMORY_SHARES = {"shared": (0.6, 0.3), "split": (0.9, 0.8)}
JAX_ENGINE_SHARE = 0.9  # The trainer has this share with the JAX engine, which needs no servers.
SERVER_GPUS = 2
SPARE_TOKENS = 8  # SGLang refuses or cuts a request that comes nearer than this to its context.
