#!/usr/bin/env bash
# usage: install_trainer.sh VENV gpu|tpu|cpu
# Installs this checkout in an environment of its own, with the JAX and the FAISS for that device.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
venv=${1:?usage: install_trainer.sh VENV gpu|tpu|cpu} device=${2:?usage: install_trainer.sh VENV gpu|tpu|cpu}
case $device in
  gpu) extra='[cuda]' ;;
  tpu) extra='[tpu]' ;;
  cpu) extra='' ;;
  *) echo "install_trainer.sh: the device must be gpu, tpu or cpu, not $device" >&2 && exit 2 ;;
esac
pip() { "$venv/bin/python" -m pip --quiet "$@"; }

python=$(project_python)
"$python" -m venv "$venv"
pip install --editable "${launch%/*}$extra"
if [ "$device" = gpu ]; then
  # The two own the same files, and an extra cannot take a dependency away. An earlier try may have left either.
  pip uninstall --yes faiss-cpu faiss-gpu
  pip install --no-warn-conflicts 'faiss-gpu>=1.15.1'
fi
