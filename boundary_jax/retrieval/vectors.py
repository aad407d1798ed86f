"""This module writes an exact FAISS file as vectors arrive, derives an approximate one from it, and opens either."""

import math
import os
import struct
from collections.abc import Callable
from pathlib import Path

import faiss
import numpy as np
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
