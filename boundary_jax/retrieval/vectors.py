"""This module writes exact FAISS files as vectors arrive, derives approximate ones, and opens them on CPUs or GPUs."""

import logging
import math
import os
import struct
from collections.abc import Callable
from pathlib import Path

import faiss
import numpy as np
import pynvml
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from boundary_jax.errors import InputError

# FAISS begins an IndexFlatIP with this header: tag, width, rows, two unused, trained, metric, count of numbers.
_FLAT_HEADER = struct.Struct("<4siqqq?iQ")
_UNUSED = 1 << 20
_SAVE_ROWS, _ADD_ROWS = 4096, 32_768

# With the lists capped, adding a vector costs the same however many there are.
_MAX_LISTS, _PROBES = 4096, 64
_ROWS_PER_LIST = 39  # FAISS's k-means warns with any fewer.
_BUILD_BREADTH, _SEARCH_BREADTH = 64, 128
_MATMUL_QUERIES = 3

# It takes the rows to embed, and a callback for its progress.
Embed = Callable[[slice, Callable[[int], object]], Float[np.ndarray, "rows D"]]

_GIB = 1 << 30
_SCRATCH = 2 * _GIB  # Each GPU also holds FAISS's work space of up to 1.5 GiB, and the CUDA context.
_ID_BYTES = 8

log = logging.getLogger(__name__)


def write_flat(path: Path, rows: int, width: int, vectors: Embed) -> None:
    """Writes a flat index, resuming where an earlier call stopped. faiss.write_index needs every vector in memory."""
    header = _FLAT_HEADER.pack(b"IxFI", width, rows, _UNUSED, _UNUSED, True, faiss.METRIC_INNER_PRODUCT, rows * width)
    path.touch()
    with path.open("r+b") as file:
        done = max(0, path.stat().st_size - len(header)) // (4 * width)
        if done < rows:
            done -= done % _SAVE_ROWS  # Only whole pieces are known to have reached the disk.
        file.write(header)
        file.seek(done * 4 * width, os.SEEK_CUR)
        with tqdm(desc="Embedding", total=rows, initial=done, unit=" passages", delay=2) as bar:
            for first in range(done, rows, _SAVE_ROWS):
                piece = vectors(slice(first, min(first + _SAVE_ROWS, rows)), bar.update)
                if not np.isfinite(piece).all():
                    raise InputError(f"the encoder gave numbers that are not finite, in passages from {first} on")
                file.write(piece.astype("<f4").data)
                file.flush()
                os.fsync(file.fileno())


def write_approximate(path: Path, kind: str, flat: faiss.Index) -> None:
    """`ivf` keeps a byte per number, in lists round k-means centres. `hnsw` keeps the vectors and adds a graph."""
    rows = flat.ntotal
    if kind == "ivf":
        lists = max(1, min(_MAX_LISTS, 4 * math.isqrt(rows), rows // _ROWS_PER_LIST))
        index = faiss.index_factory(flat.d, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        settings = {"nprobe": min(lists, _PROBES)}
        sample = np.random.default_rng(0).choice(rows, min(rows, (_ROWS_PER_LIST + 1) * lists), replace=False)
        index.train(flat.reconstruct_batch(np.sort(sample)))
    else:
        index = faiss.index_factory(flat.d, "HNSW32", faiss.METRIC_INNER_PRODUCT)
        settings = {"efConstruction": _BUILD_BREADTH, "efSearch": _SEARCH_BREADTH}
    for name, value in settings.items():  # They are saved with it.
        faiss.ParameterSpace().set_index_parameter(index, name, value)
    for first in tqdm(range(0, rows, _ADD_ROWS), f"Building {kind}", delay=2):
        index.add(flat.reconstruct_n(first, min(_ADD_ROWS, rows - first)))
    try:
        faiss.write_index(index, str(path))
    except RuntimeError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def open_vectors(path: Path) -> faiss.Index:
    """Opens a FAISS file memory-mapped, so the vectors are read as searches need them."""
    try:
        return faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
    except RuntimeError as error:
        reason = str(error).rpartition("failed: ")[2]
        raise InputError(f"{path} is not a whole FAISS index: {reason}") from error


def nearest(
    index: faiss.Index, queries: Float[np.ndarray, "queries D"], top_k: int
) -> tuple[Float[np.ndarray, "queries top_k"], Int[np.ndarray, "queries top_k"]]:
    """Returns scores and rows. By default FAISS scans once per query, up to hundreds, where one matmul is faster."""
    faiss.cvar.distance_compute_blas_threshold = 0 if len(queries) >= _MATMUL_QUERIES else 1 << 17
    return index.search(queries, top_k)


def shard_over_gpus(index: faiss.Index) -> faiss.Index:
    """Shards the index, flat vectors in half precision. With faiss-cpu, or a kind it cannot shard, nothing moves."""
    gpus = faiss.get_num_gpus()
    if not gpus:
        return index
    if isinstance(index, faiss.IndexFlat):
        shared, split = 0, index.ntotal * (2 * index.d + 4)  # A norm is kept beside each vector.
    elif isinstance(index, faiss.IndexIVFFlat | faiss.IndexIVFScalarQuantizer | faiss.IndexIVFPQ):
        shared, split = index.nlist * index.d * 4, index.ntotal * (index.code_size + _ID_BYTES)
    else:
        log.info("FAISS cannot shard an %s over GPUs, so it is searched on the CPU.", type(index).__name__)
        return index
    needed, free = split // gpus + shared + _SCRATCH, min(_free_bytes(gpus))
    if needed > free:
        raise InputError(
            f"the index needs {needed / _GIB:.1f} GiB on each of {gpus} GPU(s), and one has {free / _GIB:.1f} GiB "
            "free; use more GPUs, compress it (boundary-jax index --kind=ivf --vectors=FILE), "
            "or search it on the CPU (boundary-jax serve --nogpu)"
        )
    options = faiss.GpuMultipleClonerOptions()
    options.shard, options.useFloat16 = True, True
    options.use_cuvs = False  # cuVS has no scalar-quantised lists.
    return faiss.index_cpu_to_all_gpus(index, options)


def _free_bytes(gpus: int) -> list[int]:
    """Returns each GPU's free memory. NVML sees every GPU of the machine, so CUDA_VISIBLE_DEVICES is applied here."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")[:gpus]] if visible else map(str, range(gpus))
    try:
        pynvml.nvmlInit()
        handles = [
            pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(name)
            for name in names
        ]
        return [pynvml.nvmlDeviceGetMemoryInfo(handle).free for handle in handles]
    except pynvml.NVMLError as error:
        raise OSError(f"cannot read the GPUs' free memory: {error}") from error
