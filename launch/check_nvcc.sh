#!/usr/bin/env bash
# usage: check_nvcc.sh SGLANG_VENV
# SGLang builds kernels as it starts, and has no fallback. This finds its compilers as it does, and builds one line.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
PATH=${1:?usage: check_nvcc.sh SGLANG_VENV}/bin:$PATH # As in sglang_server.sh.

# The rule of sglang/kernels/jit/utils/compile/toolchain.py, which follows no link.
home=/usr/local/cuda
for wheels in "$1"/lib/python*/site-packages/nvidia/cu13; do # SGLang installs this toolkit, as a last resort.
  [[ -f $home/bin/nvcc || ! -f $wheels/bin/nvcc ]] || home=$wheels
done
if found=$(type -P nvcc); then home=$(dirname "$(dirname "$found")"); fi
home=${CUDA_HOME:-${CUDA_PATH-$home}}
nvcc=$home/bin/nvcc cxx=${CXX-c++} libraries=$home/lib64 runtime=-lcudart
[[ -d $libraries || ! -d $home/lib ]] || libraries=$home/lib
[[ -e $libraries/libcudart.so || ! -e $libraries/libcudart.so.13 ]] || runtime=-l:libcudart.so.13
remedy="install g++ 10 or later, and set CUDA_HOME to the folder of a CUDA 13 toolkit"
[ -x "$nvcc" ] || fail "SGLang builds its kernels with $nvcc, which is not there; $remedy"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
echo 'template <class T> requires (sizeof(T) > 1) __global__ void one(T *x) { *x = 1; } template __global__ void one(int *);' \
  >"$scratch/one.cu"
flags=(-std=c++20 -Xcompiler -fPIC)
capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || true
[[ ! $capability =~ ^([0-9]+)\.([0-9]) ]] || flags+=("-arch=sm_${BASH_REMATCH[1]}${BASH_REMATCH[2]}")
"$nvcc" "${flags[@]}" -c "$scratch/one.cu" -o "$scratch/one.o" >&2 ||
  fail "$nvcc cannot compile C++20 for this GPU, as SGLang needs; $remedy"
"$cxx" "$scratch/one.o" -shared -L"$libraries" "$runtime" -o "$scratch/one.so" >&2 ||
  fail "$cxx cannot link against libcudart in $libraries, as SGLang needs; $remedy"
