"""How a node's GPUs are divided between the trainer and the rollouts. launch/node.sh and `plan` both follow this."""

# Of each GPU's memory, the trainer's share and the SGLang servers'. The rest is for CUDA and their scratch space.
SHARES = {"shared": (0.6, 0.3), "split": (0.9, 0.8)}
ALONE = 0.9  # The trainer's share with the JAX engine, and no servers.
SERVER_GPUS = 2
SPARE_TOKENS = 8  # SGLang refuses or cuts a request that comes nearer than this to its context.
