"""This module moves a FAISS index to the GPUs, once it is known to fit."""

import logging
import os

import faiss
import pynvml

from boundary_jax.errors import InputError

_GIB = 1 << 30
_SCRATCH = 2 * _GIB  # Each GPU also holds FAISS's work space of up to 1.5 GiB, and the CUDA context.
_ID_BYTES = 8

log = logging.getLogger(__name__)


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
