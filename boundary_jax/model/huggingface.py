"""This module finds, checks, loads and writes Hugging Face model folders."""

import json
import math
import re
import shutil
from collections.abc import Iterator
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
    is_adapter,
    merged_weight,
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


def _stored_names(name: str, layers: int) -> list[str]:
    if name.startswith(LAYERS):
        return [f"model.layers.{layer}.{name.removeprefix(LAYERS)}" for layer in range(layers)]
    return [name if name == _HEAD else f"model.{name}"]


def stored_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Returns the names and shapes of the tensors in a Hugging Face folder of this architecture."""
    return {
        stored: like.shape[name.startswith(LAYERS) :]
        for name, like in weight_shapes(ModelSpec(architecture)).items()
        for stored in _stored_names(name, architecture.layers)
    }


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
        stored = [tensors[stored] for stored in _stored_names(name, architecture.layers)]
        array = np.stack([layer[part[1:]] for layer in stored[part[0]]]) if name.startswith(LAYERS) else stored[0][part]
        return array.astype(jnp.dtype(compute_dtype(name, ModelSpec(architecture, dtype))), copy=False)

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


def save_model(weights: Weights, spec: ModelSpec, source: Path, output: Path, dtype: str = "float32") -> None:
    """Writes the weights, with LoRA merged, beside the config and tokenizer of the model in `source`."""
    for name in _METADATA_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, output / name)
    config = saved_config(source)
    config.pop("torch_dtype", None)
    config.update(dtype=dtype, tie_word_embeddings=spec.architecture.tied)
    (output / _CONFIG).write_text(json.dumps(config, indent=2))

    # The files are planned in the order of the layers, in which the tensors arrive, so about one is in memory at once.
    shapes = sorted(stored_shapes(spec.architecture).items(), key=lambda item: [*map(int, re.findall(r"\d+", item[0]))])
    plan = huggingface_hub.split_state_dict_into_shards_factory(
        dict(shapes),
        get_storage_size=lambda shape: math.prod(shape) * jnp.dtype(dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    shards: dict[str, dict[str, np.ndarray]] = {file: {} for file in plan.filename_to_tensors}
    for name, tensor in stored_tensors(weights, spec, dtype):
        file = plan.tensor_to_filename[name]
        shards[file][name] = np.ascontiguousarray(tensor)  # safetensors would scramble a strided view.
        if len(shards[file]) == len(plan.filename_to_tensors[file]):
            try:
                safetensors.numpy.save_file(shards.pop(file), output / file, metadata={"format": "pt"})
            except safetensors.SafetensorError as error:
                raise OSError(f"cannot write weights in {output}: {error}") from error
    assert not shards, "the weights lack a tensor of their architecture"
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (output / _INDEX).write_text(json.dumps(index, indent=2))


def stored_tensors(weights: Weights, spec: ModelSpec, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields tensors with LoRA merged, a layer at a time, so no device holds two models. Every process must iterate."""
    stacked = {name: weight for name, weight in weights.items() if name.startswith(LAYERS)}
    for name in sorted(weights.keys() - stacked.keys()):
        yield _stored_names(name, 0)[0], to_host(weights[name].astype(dtype))
    for layer in range(spec.architecture.layers):
        for name, tensor in to_host(_merged_layer(stacked, layer, spec.lora_scale, dtype)).items():
            yield _stored_names(name, layer + 1)[layer], tensor


@partial(jax.jit, static_argnames="dtype")
def _merged_layer(stacked: Weights, layer: int, lora_scale: float, dtype: str) -> Weights:
    own = {name: weight[layer] for name, weight in stacked.items()}
    return {name: merged_weight(own, name, lora_scale).astype(dtype) for name in own if not is_adapter(name)}
