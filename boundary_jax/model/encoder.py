"""This is E5 in Flax NNX, a BERT whose hidden states are averaged over a text and normalised (arXiv:2212.03533).

Texts of like length share a batch, and short ones share a row, so next to no padding is computed.
"""

import bisect
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from boundary_jax.errors import InputError
from boundary_jax.model.huggingface import open_tensors, saved_config
from boundary_jax.model.sharding import replicated

Hidden = Float[Array, "T D"]
Read = Callable[[str], np.ndarray]
Advance = Callable[[int], object]  # It is told how many more texts are done.

_WIDTH_STEP = 16  # Each row width is compiled once.
_SHARED_WIDTH = 64  # This holds a few queries. In wider rows, attention would outweigh the padding saved.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 32768  # A batch has this many tokens for each device.


class Dense(nnx.Module):
    def __init__(self, read: Read, name: str) -> None:
        self.kernel = nnx.Param(read(f"{name}.weight").swapaxes(-1, -2))
        self.bias = nnx.Param(read(f"{name}.bias"))

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        return x @ self.kernel[...] + self.bias[...]


class LayerNorm(nnx.Module):
    def __init__(self, read: Read, name: str, epsilon: float) -> None:
        self.epsilon = epsilon
        self.weight, self.bias = nnx.Param(read(f"{name}.weight")), nnx.Param(read(f"{name}.bias"))

    def __call__(self, x: Hidden) -> Hidden:
        x -= x.mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon) * self.weight[...] + self.bias[...]


class Layer(nnx.Module):
    def __init__(self, read: Read, heads: int, epsilon: float) -> None:
        self.heads = heads
        self.query, self.key, self.value = (Dense(read, f"attention.self.{name}") for name in ("query", "key", "value"))
        self.output = Dense(read, "attention.output.dense")
        self.attention_norm = LayerNorm(read, "attention.output.LayerNorm", epsilon)
        self.up, self.down = Dense(read, "intermediate.dense"), Dense(read, "output.dense")
        self.mlp_norm = LayerNorm(read, "output.LayerNorm", epsilon)

    def __call__(self, x: Hidden, segments: Int[Array, "B S"]) -> Hidden:
        queries, keys, values = (
            projection(x).reshape(*segments.shape, self.heads, -1).swapaxes(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        scores = jnp.einsum("bkqh,bksh->bkqs", queries * queries.shape[-1] ** -0.5, keys)
        scores = jnp.where(segments[:, None, :, None] == segments[:, None, None, :], scores, -jnp.inf)
        out = (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape)
        x = self.attention_norm(x + self.output(out))
        inner = self.up(x)
        gelu = inner * (1 + jax.lax.erf(inner * 0.5**0.5)) / 2  # jax.nn.gelu goes through erfc, which is slower.
        return self.mlp_norm(x + self.down(gelu))


class Bert(nnx.Module):
    def __init__(self, config: dict, read: Read) -> None:
        def stacked(name: str) -> np.ndarray:
            return np.stack([read(f"encoder.layer.{layer}.{name}") for layer in range(config["num_hidden_layers"])])

        epsilon = config.get("layer_norm_eps", 1e-12)
        self.words = nnx.Param(read("embeddings.word_embeddings.weight"))
        first_type = read("embeddings.token_type_embeddings.weight")[0]
        self.positions = nnx.Param(read("embeddings.position_embeddings.weight") + first_type)
        self.norm = LayerNorm(read, "embeddings.LayerNorm", epsilon)
        self.layers = Layer(stacked, config["num_attention_heads"], epsilon)

    def __call__(self, tokens: Int[Array, "B S"], positions: Int[Array, "B S"], segments: Int[Array, "B S"]) -> Hidden:
        """Returns in row i the sum of the hidden states of the text whose segment id is i. Padding has the id -1."""
        x = self.norm(self.words[...][tokens.ravel()] + self.positions[...][positions.ravel()])
        x, _ = jax.lax.scan(lambda x, layer: (layer(x, segments), None), x, self.layers)
        return jax.ops.segment_sum(x, segments.ravel(), segments.size // 2)  # A text has at least [CLS] and [SEP].


class Encoder:
    """The encoder embeds texts on all local devices. A text is cut at the model's context."""

    def __init__(self, folder: Path) -> None:
        config, tensors = saved_config(folder), open_tensors(folder)
        kind = config.get("model_type"), config.get("hidden_act"), config.get("position_embedding_type", "absolute")
        if kind != ("bert", "gelu", "absolute"):
            raise InputError(f"the encoder {folder} is not a BERT like E5: it has (type, activation, positions) {kind}")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise InputError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(config["max_position_embeddings"])
        hashes = {}

        def read(name: str) -> np.ndarray:
            if name not in tensors:
                raise InputError(f"the weights in {folder} lack {name}")
            weight = tensors[name].get_tensor(name).astype(np.float32, copy=False)
            hashes[name] = hashlib.sha256(weight.data).hexdigest()
            return weight

        mesh = Mesh(jax.local_devices(), ("rows",))
        self._model = jax.device_put(Bert(config, read), replicated(mesh))
        self._run = jax.jit(
            jax.shard_map(
                lambda model, batch: model(*batch[0])[None],
                mesh=mesh,
                in_specs=(PartitionSpec(), PartitionSpec("rows")),
                out_specs=PartitionSpec("rows"),
            )
        )
        self._devices = mesh.size
        self._batch_tokens = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
        self.width: int = config["hidden_size"]
        # Saved indexes hold this, so it must stay the same from release to release.
        identity = json.dumps([hashes, self._tokenizer.get_vocab()], sort_keys=True)
        self.digest = hashlib.sha256(identity.encode()).hexdigest()

    def embed(self, texts: Sequence[str], advance: Advance | None = None) -> Float[np.ndarray, "texts D"]:
        """Returns unit vectors. The caller adds E5's prefixes."""
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(list(texts))]
        vectors = np.empty((len(texts), self.width), np.float32)
        plans = _batches([len(ids) for ids in tokens], self._devices, self._batch_tokens)
        batches = (_lay_out(tokens, rows, width, self._devices) for width, rows in plans)
        running = ((members, self._run(self._model, batch)) for batch, members in batches)
        # `pairwise` looks one batch ahead, so each batch runs while the next is laid out.
        for (members, sums), _ in itertools.pairwise(itertools.chain(running, [([], None)])):
            text, device, segment = np.array(members).T
            vectors[text] = np.asarray(sums)[device, segment]
            if advance:
                advance(len(members))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _batches(lengths: Sequence[int], devices: int, batch_tokens: int) -> Iterator[tuple[int, list[list[int]]]]:
    """Yields each batch's width and the texts of its rows. A row takes the longest text that fits, until none does."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    left = sum(lengths)
    while waiting:
        width = -(-max(lengths[waiting[-1]], min(_SHARED_WIDTH, left)) // _WIDTH_STEP) * _WIDTH_STEP
        per_device = max(1, min(batch_tokens, left // devices) // width)
        rows: list[list[int]] = [[] for _ in range(devices << per_device.bit_length() - 1)]
        for row in rows:
            room = width
            while fitting := bisect.bisect_right(waiting, room, key=lengths.__getitem__):
                row.append(waiting.pop(fitting - 1))
                room -= lengths[row[-1]]
            left -= width - room
        yield width, rows


def _lay_out(
    tokens: Sequence[list[int]], rows: list[list[int]], width: int, devices: int
) -> tuple[Int[np.ndarray, "devices 3 B S"], list[tuple[int, int, int]]]:
    """Returns each device's tokens, positions and segment ids, and each text's (index, device, segment id)."""
    batch = np.zeros((devices, 3, len(rows) // devices, width), np.int32)
    batch[:, 2] = -1
    members, counts = [], [0] * devices
    for number, row in enumerate(rows):
        local_row, device = divmod(number, devices)
        start = 0
        for text in row:
            size = len(tokens[text])
            batch[device, :, local_row, start : start + size] = tokens[text], range(size), [counts[device]] * size
            members.append((text, device, counts[device]))
            counts[device] += 1
            start += size
    return batch, members
