#!/usr/bin/env bash
# usage: benchmarks/run.sh --questions=FILE --corpus=FILE --output=OUT.json [FLAG OF step/compare.py ...]
#
# Times whole training steps beside the peers, each in its own environment under $VENVS (default .venvs).
# PEERS lists them: trl, the faster and the default, and tunix, which needs 20 GB. Run it on an idle machine.
# docs/performance.md gives the method.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/../launch/common.sh"
show_help "$@"
root=${launch%/*}
venvs=${VENVS:-$root/.venvs}
venv=${VENV:-$venvs/trainer-cpu}
[ -x "$venv/bin/boundary-jax" ] || "$launch/install_trainer.sh" "$venv" cpu

declare -A packages=([trl]="torch trl==1.21.0 peft" [tunix]="google-tunix==0.1.7")
peers=()
for peer in ${PEERS:-trl}; do
  pip=("$venvs/$peer/bin/python" -m pip install --quiet)
  if [ ! -f "$venvs/$peer/installed" ]; then
    python=$(project_python)
    "$python" -m venv "$venvs/$peer"
    # The peers share this project's episode, retriever and reward, which need only these.
    # shellcheck disable=SC2086
    "${pip[@]}" ${packages[$peer]} icu4py jaxtyping ml-collections platformdirs pyarrow PyStemmer scipy
    "${pip[@]}" --no-deps --editable "$root"
    touch "$venvs/$peer/installed"
  fi
  peers+=("--peer=$peer=$venvs/$peer/bin/python")
done
exec "$venv/bin/python" "$root/benchmarks/step/compare.py" "${peers[@]}" "$@"
