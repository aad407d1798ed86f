"""This module finds, checks, loads and writes Hugging Face model folders."""

import json
import math
import re
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh
from tqdm.auto import tqdm

from boundary_jax.errors import InputError
from boundary_jax.model.architecture import Architecture, read_architecture
from boundary_jax.model.decoder import ModelSpec
from boundary_jax.model.sharding import to_host
from boundary_jax.model.weights import (
    LAYERS,
    Weights,
    compute_dtype,
    merged_weights,
    sharded_shapes,
    weight_shapes,
)

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_METADATA_FILES = (
    _CONFIG, "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja",
)  # fmt: skip
_ADAPTERS = ("adapter_config.json", "lora_adapter/adapter_config.json")  # PEFT and verl save adapters here.
_SHARD_BYTES = 4 << 30
_WRITING_BYTES = 2 << 30  # Smaller files are written side by side, up to this much at once.


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def find_model(name: str, weights: bool = True) -> Path:
    """Returns the folder of a local model, or downloads a hub model, with its weights only if `weights` is set."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        patterns = [*_METADATA_FILES, *_ADAPTERS, *([_INDEX, "model*.safetensors"] if weights else [])]
        bar = None if weights else _NoBar  # Inputs are still being checked, and an error should stand alone.
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=bar))
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"model {name!r} is not a folder, and the hub did not supply it: {reason}") from error
    if adapter := next(filter(Path.is_file, map(folder.joinpath, _ADAPTERS)), None):
        raise InputError(
            f"model {name!r} has an adapter that is not merged into its weights ({adapter}). Merge it with PEFT's "
            "merge_and_unload(), and save the model and its tokenizer in a new folder; or move it away to use the base"
        )
    if not (folder / _CONFIG).is_file():
        raise InputError(f"model {name!r} has no {_CONFIG}")
    return folder


def saved_config(folder: Path) -> dict:
    try:
        return json.loads((folder / _CONFIG).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{folder / _CONFIG} is not JSON: {error}") from error


def declared_architecture(folder: Path) -> Architecture:
    """Returns the architecture that config.json declares, without reading any weights."""
    return read_architecture(saved_config(folder))


def stored_architecture(folder: Path) -> Architecture:
    """Returns the declared architecture, but untied if the stored head differs from the embedding."""
    architecture, tensors = declared_architecture(folder), open_tensors(folder)
    if architecture.tied and _HEAD in tensors and _EMBEDDING in tensors:
        head, embedding = (tensors[name].get_tensor(name) for name in (_HEAD, _EMBEDDING))
        return replace(architecture, tied=np.array_equal(head, embedding))
    return architecture


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _INDEX).is_file():
        names = json.loads((folder / _INDEX).read_text())["weight_map"].values()
        return [folder / name for name in sorted({Path(name).name for name in names})]
    return [folder / "model.safetensors"]


def model_files(folder: Path) -> list[Path]:
    """Returns every file that loading the model reads."""
    present = [folder / name for name in (*_METADATA_FILES, _INDEX) if (folder / name).is_file()]
    return present + _weight_files(folder)


def open_tensors(folder: Path) -> dict[str, safetensors.safe_open]:
    """Returns, for each tensor's name, the open file that holds it."""
    tensors = {}
    for path in _weight_files(folder):
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"cannot read the safetensors weights {path}: {error}") from error
        tensors.update(dict.fromkeys(file.keys(), file))
    return tensors


def _stored_names(name: str, architecture: Architecture) -> np.ndarray:
    """Returns the names of a weight's tensors, in an array with the axes that it is stacked on: layers and experts."""
    if not name.startswith(LAYERS):
        return np.array(name if name == _HEAD else f"model.{name}", object)
    names = np.array([f"model.layers.{n}.{name.removeprefix(LAYERS)}" for n in range(architecture.layers)], object)
    if ".experts." not in name:
        return names
    experts = range(architecture.experts)
    return np.array([[layer.replace(".experts.", f".experts.{n}.") for n in experts] for layer in names], object)


def stored_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor that a Hugging Face folder of this architecture holds."""
    stacks = (
        (_stored_names(name, architecture), like) for name, like in weight_shapes(ModelSpec(architecture)).items()
    )
    return {stored: like.shape[names.ndim :] for names, like in stacks for stored in names.flat}


def load_weights(folder: Path, architecture: Architecture, mesh: Mesh, dtype: str = "float32") -> Weights:
    """Loads the weights onto the mesh. Each process reads only the shards that its own devices hold."""
    tensors = {name: file.get_slice(name) for name, file in open_tensors(folder).items()}
    for name, shape in stored_shapes(architecture).items():
        if name not in tensors:
            raise InputError(f"the weights in {folder} lack {name}, which {_CONFIG} calls for")
        if tensors[name].get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise InputError(f"quantised weights are not supported ({name} is {tensors[name].get_dtype()})")
        if tuple(tensors[name].get_shape()) != shape:
            raise InputError(f"{name} has shape {tensors[name].get_shape()}, but {_CONFIG} calls for {list(shape)}")

    def read(name: str, part: tuple[slice, ...]) -> np.ndarray:
        names, wanted = _stored_names(name, architecture), compute_dtype(name, ModelSpec(architecture, dtype))
        own = np.asarray(names[part[: names.ndim]], object)
        array = np.stack([tensors[stored][part[names.ndim :]] for stored in own.flat])
        return array.reshape(*own.shape, *array.shape[1:]).astype(jnp.dtype(wanted), copy=False)

    return {
        name: jax.make_array_from_callback(like.shape, like.sharding, partial(read, name))
        for name, like in sharded_shapes(ModelSpec(architecture), mesh).items()
    }


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `output` only once it is complete."""
    scratch = output.with_name(f".{output.name}.boundary-jax-partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        scratch.replace(output)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def copy_model(source: Path, output: Path) -> None:
    with new_folder(output) as folder:
        for path in model_files(source):
            shutil.copyfile(path, folder / path.name)


def save_model(
    weights: Weights,
    spec: ModelSpec,
    source: Path,
    output: Path,
    dtype: str = "float32",
    shard_bytes: int | None = None,
) -> None:
    """Writes the weights, with LoRA merged, beside the config and tokenizer of the model in `source`."""
    for name in _METADATA_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, output / name)
    config = saved_config(source)
    config.pop("torch_dtype", None)
    config.update(dtype=dtype, tie_word_embeddings=spec.architecture.tied)
    (output / _CONFIG).write_text(json.dumps(config, indent=2))

    # The files are planned in the order of the layers, in which the tensors arrive, so few are in memory at once.
    shapes = sorted(stored_shapes(spec.architecture).items(), key=lambda item: [*map(int, re.findall(r"\d+", item[0]))])
    plan = huggingface_hub.split_state_dict_into_shards_factory(
        dict(shapes),
        get_storage_size=lambda shape: math.prod(shape) * jnp.dtype(dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=(shard_bytes := shard_bytes or _SHARD_BYTES),
    )
    shards: dict[str, dict[str, np.ndarray]] = {file: {} for file in plan.filename_to_tensors}
    writes: deque[Future] = deque()
    with ThreadPoolExecutor() as pool:
        for name, tensor in stored_tensors(weights, spec, dtype):
            file = plan.tensor_to_filename[name]
            shards[file][name] = np.ascontiguousarray(tensor)  # safetensors would scramble a strided view.
            if len(shards[file]) == len(plan.filename_to_tensors[file]):
                writes.append(pool.submit(_write_shard, shards.pop(file), output / file))
            if len(writes) * shard_bytes > _WRITING_BYTES:
                writes.popleft().result()
    for write in writes:
        write.result()
    assert not shards, "the weights lack a tensor of their architecture"
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (output / _INDEX).write_text(json.dumps(index, indent=2))


def _write_shard(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write weights in {path.parent}: {error}") from error


def stored_tensors(weights: Weights, spec: ModelSpec, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields tensors with LoRA merged, a layer at a time, so no device holds two models. Every process must iterate."""
    stacked = {name: weight for name, weight in weights.items() if name.startswith(LAYERS)}
    names = {name: _stored_names(name, spec.architecture) for name in stacked}

    def start(layer: int) -> Weights:
        return jax.copy_to_host_async(_stored_layer(stacked, layer, spec.lora_scale, dtype))

    upcoming = start(0)
    for name in sorted(weights.keys() - stacked.keys()):
        yield _stored_names(name, spec.architecture).item(), to_host(weights[name].astype(dtype))
    for layer in range(spec.architecture.layers):  # The devices work on the next layer while this one is written.
        current, upcoming = upcoming, start(layer + 1) if layer + 1 < spec.architecture.layers else {}
        for name, tensor in to_host(current).items():
            own = names[name][layer, ...]
            yield from zip(own.flat, tensor.reshape(-1, *tensor.shape[own.ndim :]), strict=True)


@partial(jax.jit, static_argnames="dtype")
def _stored_layer(stacked: Weights, layer: int, lora_scale: float, dtype: str) -> Weights:
    return {name: weight.astype(dtype) for name, weight in merged_weights(stacked, lora_scale, layer).items()}
