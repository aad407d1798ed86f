"""A snapshot is one version of the weights, written for a server, with the log-probs that the server must give."""

import contextlib
import itertools
import secrets
import shutil
import weakref
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Float, Int

from boundary_jax.model.decoder import Decoder, ModelSpec
from boundary_jax.model.huggingface import open_tensors, save_model, stored_tensors
from boundary_jax.model.sharding import to_host
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import Weights, bind, is_adapter, without_lora
from boundary_jax.trajectory import Tokens

_PROBE = "What is the setting of the book? <think>The author is unknown, so I will look it up.</think><search>"
_SHARED_MEMORY, _PREFIX = Path("/dev/shm"), "boundary-jax-weights-"
_SAMPLED_WEIGHT, _SAMPLE_ROWS = "model.layers.0.self_attn.o_proj.weight", 16
SHARD_BYTES = 128 << 20  # Small files are written side by side.


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: int
    serial: int  # It counts the writes, since a frozen model and the policy may have the same version.
    folder: Path
    shapes: dict[str, tuple[int, ...]]
    probe: Tokens
    logprobs: Float[np.ndarray, " predictions"]  # These are the trainer's, for the probe.
    weight_sample: Float[np.ndarray, "rows width"]  # These few weights tell how much a version changed.

    @property
    def name(self) -> str:
        """The name identifies these weights on a server, which the version alone does not."""
        return f"{self.folder.parent.name}/{self.serial}/{self.version}"


class Snapshots:
    """It keeps only the latest version on disk, for as long as this object lives."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, model: Path, parent: str | None) -> None:
        self._spec, self._model, self._probe = spec, model, tokenizer.encode(_PROBE)
        self._serials = itertools.count()
        self._parent = Path(parent).expanduser().resolve() if parent else _SHARED_MEMORY
        self._parent.mkdir(parents=True, exist_ok=True)
        if not parent:  # A shared folder's locks may not hold between hosts.
            _remove_abandoned(self._parent)

    @cached_property
    def _root(self) -> tuple[Path, bool]:
        """It is a folder of one name on every host, and whether this host writes it or sees process 0's there."""
        name = np.frombuffer(secrets.token_hex(8).encode(), np.uint8).astype(np.int32)
        if jax.process_index() == 0:
            self._claim(name)
        if jax.process_count() > 1:
            name = multihost_utils.broadcast_one_to_all(name)
        return self._folder(name), jax.process_index() == 0 or self._claim(name)

    def _folder(self, name: Int[np.ndarray, " letters"]) -> Path:
        return self._parent / f"{_PREFIX}{''.join(map(chr, name))}"

    def _claim(self, name: Int[np.ndarray, " letters"]) -> bool:
        try:
            (root := self._folder(name)).mkdir(0o700)
        except FileExistsError:
            return False
        weakref.finalize(self, shutil.rmtree, root, ignore_errors=True)
        self._lock = filelock.FileLock(root / ".lock", thread_local=False)
        self._lock.acquire()
        return True

    def load(self, weights: Weights, version: int) -> Snapshot | None:
        """Every process must call this, to give its shards. Process 0 gets the snapshot."""
        spec = self._spec if any(map(is_adapter, weights)) else without_lora(self._spec)  # A frozen model has none.
        logprobs = to_host(_probe_logprobs(spec, weights, np.array([self._probe])))
        root, writes = self._root
        folder = root / str(version)
        if writes:
            for old in root.glob("[0-9]*"):  # Servers have read it, or will now be sent the new one.
                shutil.rmtree(old)
            folder.mkdir()
            save_model(weights, spec, self._model, folder, spec.dtype, SHARD_BYTES)
        else:
            for _ in stored_tensors(weights, spec, spec.dtype):
                pass
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("snapshot")
        if jax.process_index() != 0:
            return None
        tensors = {name: file.get_slice(name) for name, file in open_tensors(folder).items()}
        shapes = {name: tuple(tensor.get_shape()) for name, tensor in tensors.items()}
        sample = tensors[_SAMPLED_WEIGHT][:_SAMPLE_ROWS]
        return Snapshot(version, next(self._serials), folder, shapes, self._probe, logprobs, sample)


def _remove_abandoned(where: Path) -> None:
    """Deletes the weights of killed runs, which would stay in memory until a restart. A live run locks first."""
    for version in list(where.glob(f"{_PREFIX}*/[0-9]*")):
        with contextlib.suppress(OSError), filelock.FileLock(version.parent / ".lock", blocking=False):
            shutil.rmtree(version.parent)


@partial(jax.jit, static_argnames="spec")
def _probe_logprobs(spec: ModelSpec, weights: Weights, tokens: Int[Array, "1 T"]) -> Float[Array, " T-1"]:
    model, length = bind(Decoder, spec, weights), tokens.shape[1]
    hidden = model(tokens, jnp.arange(length)[None], jnp.full_like(tokens, length))[0, :-1]
    logits = jnp.einsum("td,vd->tv", hidden, model.head, preferred_element_type=jnp.float32)
    return jax.nn.log_softmax(logits)[jnp.arange(length - 1), tokens[0, 1:]]
