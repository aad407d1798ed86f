#!/usr/bin/env bash
# usage: benchmarks/gpu_compile.sh --output=OUT.json [--presets=A,B]
#
# Compiles each preset's update and decode step with XLA's GPU compiler, which needs no GPU. It installs that
# in $GPU_COMPILER_VENV, by default .venvs/gpu-compiler.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/../launch/common.sh"
show_help "$@"
root=${launch%/*}
venv=${GPU_COMPILER_VENV:-$root/.venvs/gpu-compiler}

if [ ! -f "$venv/installed" ]; then
  python=$(project_python)
  "$python" -m venv "$venv"
  pip=("$venv/bin/python" -m pip install --quiet --no-compile)
  "${pip[@]}" --editable "$root" nvidia-cuda-nvcc nvidia-nvvm
  # From 0.12.1 on, XLA compiles cuDNN's attention only where cuDNN itself can start.
  "${pip[@]}" --no-deps jax{,lib,-cuda13-pjrt,-cuda13-plugin}==0.12.0
  touch "$venv/installed"
fi
cuda=$(echo "$venv"/lib/python*/site-packages/nvidia/cu13)
export PATH=$cuda/bin:$PATH JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1
export XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_cuda_data_dir=$cuda"
exec "$venv/bin/python" "$root/benchmarks/gpu_compile.py" "$@"
