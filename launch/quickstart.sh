#!/usr/bin/env bash
# usage: launch/quickstart.sh [FLAG OF sweep ...]
#
# Installs the project in .venv, trains plain GRPO and `counterfactual` from one start on a generated world, and
# prints them side by side. It downloads no model or data. VENV names another environment, PYTHON its interpreter.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
[ $# = 0 ] || show_help "$@"
cd "$launch/.."

venv=${VENV:-.venv} output=${OUTPUT:-runs/quickstart}
if [ ! -x "$venv/bin/boundary-jax" ]; then
  echo "Installing in $venv."
  "$launch/install_trainer.sh" "$venv" cpu
fi
"$venv/bin/boundary-jax" sweep --configs=grpo,counterfactual --seeds=0 --examples --output="$output" "$@"
"$venv/bin/boundary-jax" report "$output"/{grpo,counterfactual}/seed0 --output="$output/report.html"

ours=$output/counterfactual/seed0
question=$(sed -n '1s/.*"question": "\([^"]*\)".*/\1/p' "$ours/world/test.jsonl")
printf '\nAsk it yourself. %s lists more questions.\n\n  %s ask --workdir=%s "%s"\n' \
  "$ours/world/test.jsonl" "$venv/bin/boundary-jax" "$ours" "$question"
