#!/usr/bin/env bash
# usage: benchmarks/gpu.sh OUTPUT_FOLDER [--cpu]
#
# First contact with a GPU, in under ten minutes and with no network: kernel parity, a world run, then prefill, decode
# and update rates beside transformers. --cpu runs the same steps at sizes that a CPU can take.
#
# $PYTHON (default python3) needs this project's dependencies, with torch, peft and pytest. For an image that has the
# usual machine-learning packages, put the rest in $WHEELS (default .wheels) beforehand:
#   pip download --no-deps --only-binary=:all: --dest=.wheels \
#     icu4py ml-collections platformdirs PyStemmer tenacity tensorboardX
set -uo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/../launch/common.sh"
show_help "$@"
mkdir -p "$1"
output=$(realpath "$1") python=${PYTHON:-python3} scratch=$(mktemp -d) status=0
trap 'rm -rf "$scratch"' EXIT
cd "$launch/.." || exit
shopt -s nullglob
packages=$scratch/packages
mkdir "$packages"
for wheel in "${WHEELS:-.wheels}"/*.whl; do "$python" -m zipfile --extract "$wheel" "$packages"; done
export PYTHONPATH=$PWD:$packages HF_HUB_OFFLINE=1 XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_PYTHON_CLIENT_MEM_FRACTION=0.9

step() {
  local name=$1 seconds=$2
  shift 2
  echo "== $name"
  timeout "$seconds" "$python" "$@" >"$output/$name.txt" 2>&1 || { echo "It failed, with status $?." && status=1; }
  tail -n 12 "$output/$name.txt"
}

world=(-m boundary_jax train --config=bapo:world --workdir="$scratch/world" --config.steps=20)
if [ "${2:-}" = --cpu ]; then
  step parity 600 benchmarks/parity.py --candidate=xla --length=256
  step world 600 "${world[@]}"
  step smollm2 600 benchmarks/parts.py --row=256 --batch=8 --repeats=1 --remat
else
  step parity 70 benchmarks/parity.py
  step world 190 "${world[@]}"
  step qwen3-0.6b 150 benchmarks/parts.py --shape=qwen3-0.6b --row=16384 --context=1024 --remat
  step qwen3-4b 180 benchmarks/parts.py --shape=qwen3-4b --row=16384 --context=1024 --remat --lora_rank=16
fi
exit "$status"
