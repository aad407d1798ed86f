"""Prefill, decode and the update, each alone, beside transformers on torch. The weights are random.

    python benchmarks/parts.py --shape=smollm2-135m --lora_rank=16 --row=640 --sequences=3 --scored=0.2
    python benchmarks/parts.py --shape=qwen3-0.6b --row=16384 --context=1024 --remat

Each side runs in a process of its own, so that both get the whole accelerator. It needs no network.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from absl import app, flags
from tabulate import tabulate

from boundary_jax.model.backbones import KNOWN_CONFIGS
from boundary_jax.runs.allocator import keep_freed_memory

_QWEN3 = KNOWN_CONFIGS["Qwen/Qwen3-4B"]
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "smollm2-135m": _QWEN3
    | dict(zip(_SIZES, (576, 1536, 30, 9, 3), strict=True), model_type="llama", vocab_size=49152, head_dim=64),
    "qwen3-0.6b": _QWEN3 | dict(zip(_SIZES, (1024, 3072, 28, 16, 8), strict=True)),
    "qwen3-4b": _QWEN3,
}
SHAPE = flags.DEFINE_enum("shape", "smollm2-135m", list(SHAPES), "The model's.")
DTYPE = flags.DEFINE_enum("dtype", "auto", ["auto", "bfloat16", "float32"], "Of both sides' products.")
RANK = flags.DEFINE_integer("lora_rank", 0, "0 updates every weight.")
REMAT = flags.DEFINE_bool("remat", False, "Recompute each layer in the backward pass.")
ROW = flags.DEFINE_integer("row", 640, "Tokens in an update.")
SEQUENCES = flags.DEFINE_integer("sequences", 1, "That share them: packed here, and a batch in torch.")
SCORED = flags.DEFINE_float("scored", 1.0, "The share of each sequence that carries loss.")
BATCH = flags.DEFINE_integer("batch", 64, "Sequences that are decoded at once.")
CONTEXT = flags.DEFINE_integer("context", 256, "Tokens that each has by then.")
REPEATS = flags.DEFINE_integer("repeats", 5, "Timed calls, after one that is not.")
SIDE = flags.DEFINE_enum("side", None, ["boundary_jax", "transformers"], "Measure this side alone, as JSON.")
_PREFILL_TOKENS = 128


def report(part: str, amount: float, call: Callable[[], object]) -> None:
    """`call` returns once its work is done."""
    rates = []
    for _ in range(1 + REPEATS.value):
        start = time.perf_counter()
        call()
        rates.append(amount / (time.perf_counter() - start))
    print(json.dumps([part, statistics.median(rates[1:]), min(rates[1:]), max(rates[1:])]), flush=True)


def update_batch() -> tuple[np.ndarray, int]:
    """Token ids, and how many of each sequence's last are scored."""
    length = ROW.value // SEQUENCES.value
    tokens = np.random.default_rng(0).integers(40_000, size=(SEQUENCES.value, length))
    return tokens, round(SCORED.value * (length - 1))


def update_flops_per_token() -> float:
    """What the gradient needs: no recomputation, no masked attention, and under LoRA no gradient of the weights."""
    width, mlp, layers, heads, kv_heads = (SHAPES[SHAPE.value][name] for name in _SIZES)
    head_size, vocabulary = (SHAPES[SHAPE.value][name] for name in ("head_dim", "vocab_size"))
    weights = layers * width * (3 * mlp + 2 * (heads + kv_heads) * head_size) + SCORED.value * vocabulary * width
    return (4 if RANK.value else 6) * weights + 6 * layers * heads * head_size * ROW.value / SEQUENCES.value


def measure_boundary_jax() -> None:
    import jax

    from boundary_jax.engines.cached_model import BLOCK, CachedModel, Chunks
    from boundary_jax.engines.engine import Sampling
    from boundary_jax.engines.sampling import sample
    from boundary_jax.model.architecture import read_architecture
    from boundary_jax.model.decoder import ModelSpec
    from boundary_jax.model.fused_attention import choose_attention
    from boundary_jax.model.matmul import matmul
    from boundary_jax.model.sharding import make_mesh
    from boundary_jax.model.weights import sharded_shapes
    from boundary_jax.training.optimizer import adamw
    from boundary_jax.training.packing import Example
    from boundary_jax.training.settings import LossSettings, OptimizerSettings
    from boundary_jax.training.update import Trainer, UpdateSettings

    shape, mesh, rng = read_architecture(SHAPES[SHAPE.value]), make_mesh(1, 1, 1), np.random.default_rng(0)
    on_cpu, dtype = jax.default_backend() == "cpu", DTYPE.value
    side = 2048 if on_cpu else 8192
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)
    multiply = jax.jit(lambda x: matmul("ti,oi->to", dtype, x, x, dtype))
    report("product GFLOP", 2 * side**3 / 1e9, lambda: multiply(square).block_until_ready())

    def weights(dtype: str) -> dict:
        shapes = sharded_shapes(ModelSpec(shape), mesh)
        return {
            name: jax.device_put(0.02 * jax.random.normal(jax.random.key(0), like.shape, dtype), like.sharding)
            for name, like in shapes.items()
        }

    rows, width = BATCH.value, (CONTEXT.value // BLOCK + 1) * BLOCK
    model = CachedModel(ModelSpec(shape, dtype), rows * width + 1, "bfloat16")
    model.load(weights(dtype))
    contexts = np.arange(1, rows * width + 1, dtype=np.int32).reshape(rows, width)

    def forward(rows: int, start: int, stop: int) -> jax.Array:
        positions = np.tile(np.arange(start, stop, dtype=np.int32), (rows, 1))
        tokens = rng.integers(40_000, size=positions.shape, dtype=np.int32)
        return model.forward(Chunks(tokens, positions, contexts[:rows, start:stop], contexts[:rows]))

    def decode() -> np.ndarray:
        logits, uniforms = model.logits(forward(rows, CONTEXT.value, CONTEXT.value + 1)), rng.random((rows, 2), "f")
        return np.asarray(sample(logits, np.arange(rows), uniforms, None, Sampling())[0])

    report("prefill", 8 * _PREFILL_TOKENS, lambda: forward(8, 0, _PREFILL_TOKENS).block_until_ready())
    report("decode", rows, decode)
    model = None  # Frees its cache.

    settings = UpdateSettings(ROW.value, head_chunk=64 if on_cpu else 1024)
    optimizer = adamw(OptimizerSettings(), lambda _: 1e-6)
    attention = choose_attention(shape, dtype, settings.padded_row_tokens, mesh)
    print(f"Attention: {attention}, on {jax.devices()[0].device_kind}.", file=sys.stderr)
    spec = ModelSpec(shape, dtype, remat=REMAT.value, lora_rank=RANK.value, attention=attention)
    trainer = Trainer(spec, weights(dtype if RANK.value else "float32"), mesh, LossSettings(), settings, optimizer)
    tokens, scored = update_batch()
    places = np.arange(tokens.shape[1])[-scored:]
    examples = [
        Example(row.astype(np.int32), np.isin(range(len(row)), places), np.full(scored, np.nan), 1.0, 1 / tokens.size)
        for row in tokens
    ]
    report("update", tokens.size, lambda: trainer.step([examples]))


def measure_transformers() -> None:
    import peft
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = getattr(torch, DTYPE.value)
    config = transformers.AutoConfig.for_model(**SHAPES[SHAPE.value])
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def random_tokens(*size: int) -> torch.Tensor:
        return torch.randint(40_000, size, device=device)

    side = 2048 if device == "cpu" else 8192
    square = torch.randn(side, side, dtype=dtype, device=device)
    report("product GFLOP", 2 * side**3 / 1e9, lambda: (square @ square.T)[0, 0].item())
    cache = transformers.DynamicCache(config=config)
    for layer in range(config.num_hidden_layers):
        size = (2, BATCH.value, config.num_key_value_heads, CONTEXT.value, config.head_dim)
        cache.update(*torch.randn(size, dtype=dtype, device=device), layer)

    def decode() -> list:
        logits = model(random_tokens(BATCH.value, 1), past_key_values=cache).logits[:, 0]
        return torch.multinomial(logits.float().softmax(-1), 1).tolist()

    with torch.inference_mode():
        prompts = random_tokens(8, _PREFILL_TOKENS)
        report("prefill", prompts.numel(), lambda: model.model(prompts).last_hidden_state[0, 0, 0].item())
        report("decode", BATCH.value, decode)
    cache = None  # Frees it.

    if REMAT.value:
        model.gradient_checkpointing_enable()
    lora = peft.LoraConfig(r=RANK.value, target_modules="all-linear") if RANK.value else None
    model = (peft.get_peft_model(model, lora) if lora else model.float()).train()  # What is trained is float32.
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True)
    tokens, scored = update_batch()
    tokens = torch.from_numpy(tokens).to(device)

    def update() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=dtype is torch.bfloat16):
            logits = model(tokens, logits_to_keep=scored + 1, use_cache=False).logits[:, :-1]
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, -scored:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    report("update", tokens.numel(), update)


def main(_: list[str]) -> None:
    keep_freed_memory()
    sides = {"boundary_jax": measure_boundary_jax, "transformers": measure_transformers}
    if DTYPE.value == "auto":  # Another process asks JAX, so that this one holds no accelerator.
        program = "from boundary_jax.model.weights import resolve_dtype; print(resolve_dtype('auto'))"
        flags.FLAGS.dtype = subprocess.check_output([sys.executable, "-c", program], text=True).strip()
    if SIDE.value:
        sides[SIDE.value]()
        return
    rates: dict[str, dict[str, list[float]]] = {}
    failed = False
    for side in sides:  # One that runs out of memory leaves what it had measured.
        command = [sys.executable, *sys.argv, f"--side={side}", f"--dtype={DTYPE.value}"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        failed |= bool(done.returncode)
        for part, *found in map(json.loads, done.stdout.splitlines()):
            rates.setdefault(part, {})[side] = found
    rows = [
        [part, *("{:.0f} ({:.0f}-{:.0f})".format(*own[s]) if s in own else "" for s in sides)]
        for part, own in rates.items()
    ]
    print(tabulate(rows, [f"{SHAPE.value} in {DTYPE.value}, a second", *sides], "github"))
    best_product = max(found[0] for found in rates["product GFLOP"].values())
    for side, (rate, *_) in rates.get("update", {}).items():
        useful = rate * update_flops_per_token() / 1e9
        print(f"The update of {side}: {useful:.0f} GFLOP/s, {useful / best_product:.0%} of the best product rate.")
    sys.exit(failed)


if __name__ == "__main__":
    app.run(main)
