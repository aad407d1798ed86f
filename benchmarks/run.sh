#!/usr/bin/env bash
# usage: benchmarks/run.sh --questions=FILE --corpus=FILE --output=OUT.json [FLAG OF step/compare.py ...]
#
# Times whole training steps beside TRL, which gets its own environment under $VENVS (default .venvs).
# Run it on an idle machine.
# docs/performance.md gives the method.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/../launch/common.sh"
show_help "$@"
root=${launch%/*}
venvs=${VENVS:-$root/.venvs}
venv=${VENV:-$venvs/trainer-cpu}
[ -x "$venv/bin/boundary-jax" ] || "$launch/install_trainer.sh" "$venv" cpu

peer=$venvs/trl
if [ ! -f "$peer/installed" ]; then
  "$(project_python)" -m venv "$peer"
  # The peer shares this project's episode, retriever and reward.
  "$peer/bin/python" -m pip install --quiet torch trl==1.21.1 peft --editable "$root"
  touch "$peer/installed"
fi
exec "$venv/bin/python" "$root/benchmarks/step/compare.py" "--peer=trl=$peer/bin/python" "$@"
