"""A snapshot is one version of the weights, written for a server, with the log-probs that the server must give."""

import contextlib
import itertools
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from boundary_jax.model.decoder import Decoder, ModelSpec
from boundary_jax.model.huggingface import open_tensors, save_model, stored_tensors
from boundary_jax.model.sharding import to_host
from boundary_jax.model.tokenizer import Tokenizer
from boundary_jax.model.weights import Weights, bind, is_adapter, without_lora
from boundary_jax.trajectory import Tokens

_PROBE = "What is the setting of the book? <think>The author is unknown, so I will look it up.</think><search>"
_SHARED_MEMORY, _PREFIX = Path("/dev/shm"), "boundary-jax-weights-"
_SAMPLED_WEIGHT, _SAMPLE_ROWS = "model.layers.0.mlp.down_proj.weight", 16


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
        if jax.process_index() == 0:
            where = Path(parent).expanduser().resolve() if parent else _SHARED_MEMORY
            where.mkdir(parents=True, exist_ok=True)
            if not parent:  # A shared folder's locks may not hold between hosts.
                _remove_abandoned(where)
            self._root = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=where)
            self._lock = filelock.FileLock(Path(self._root.name) / ".lock", thread_local=False)
            self._lock.acquire()

    def load(self, weights: Weights, version: int) -> Snapshot | None:
        """Every process must call this, to give its shards. Process 0 writes them and gets the snapshot."""
        spec = self._spec if any(map(is_adapter, weights)) else without_lora(self._spec)  # A frozen model has none.
        logprobs = to_host(_probe_logprobs(spec, weights, np.array([self._probe])))
        if jax.process_index() != 0:
            for _ in stored_tensors(weights, spec, spec.dtype):
                pass
            return None
        for old in Path(self._root.name).glob("[0-9]*"):  # Servers have read it, or will now be sent the new one.
            shutil.rmtree(old)
        folder = Path(self._root.name) / str(version)
        folder.mkdir()
        save_model(weights, spec, self._model, folder, spec.dtype)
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
