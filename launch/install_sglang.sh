#!/usr/bin/env bash
# usage: install_sglang.sh VENV gpu|cpu
# Gives SGLang an environment of its own, once. The CPU one is for tests, on x86_64 Linux.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
venv=${1:?usage: install_sglang.sh VENV gpu|cpu} device=${2:?usage: install_sglang.sh VENV gpu|cpu}
[ -f "$venv/installed-$device" ] && exit 0

# SGLang has no wheels for Python 3.14.
python=$(find_python SGLANG_PYTHON 3.13 3.12)
"$python" -m venv "$venv"
case $device in
  gpu) "$venv/bin/python" -m pip install --quiet sglang==1.0.1 ;;
  cpu)
    # SGLang declares gigabytes of CUDA kernels, so its dependencies are listed by hand.
    "$venv/bin/python" -m pip install --quiet --no-deps --no-compile -r "$launch/sglang-cpu-requirements.txt"
    # Its rotary layer imports this name, and on a CPU never calls it.
    packages=$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
    stub=$packages/vllm
    mkdir -p "$stub"
    touch "$stub/__init__.py"
    echo 'rotary_embedding = None' >"$stub/_custom_ops.py"
    # Its seeded sampling takes random bits from a compiled kernel that has no wheel for a CPU.
    cat >>"$packages/sglang/kernels/ops/sampling/murmur_hash.py" <<'PYTHON'

def murmur_hash32(seed, positions, col_indices):
    generators = (torch.Generator().manual_seed(hash(key) % 2**32) for key in zip(seed.tolist(), positions.tolist()))
    return torch.stack([torch.randint(2**32, col_indices.shape, generator=generator) for generator in generators])
PYTHON
    ;;
  *) echo "install_sglang.sh: the device must be gpu or cpu, not $device" >&2 && exit 2 ;;
esac
touch "$venv/installed-$device"
