#!/usr/bin/env bash
# usage: launch/sweep.sh FOLDER
#
# Runs, or resumes, the sweeps behind docs/results.md in FOLDER, and writes their tables and plots to docs/results/.
# Expect them to take hours on 2 cores. VENV names the environment, by default .venv.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
show_help "$@"
folder=$1 results=${launch%/*}/docs/results venv=${VENV:-${launch%/*}/.venv}
[ -x "$venv/bin/boundary-jax" ] || "$launch/install_trainer.sh" "$venv" cpu

"$venv/bin/boundary-jax" sweep --output="$folder/papers"
configs=grpo,bapo,akbe,joint
for change in idk_bonus=0 search_cost=0 aux_weight=0 swap_prompt=False doubt=0; do
  configs+=",joint method.$change"
done
configs+=",joint optimizer.learning_rate=3e-4"
for name in grpo bapo akbe; do # At joint's rate too.
  configs+=",$name optimizer.learning_rate=1.5e-4"
done
"$venv/bin/boundary-jax" sweep --output="$folder/joint" --configs="$configs" --seeds=9,10,11,12,13 \
  --config.token_budget=800000 --config.steps=1000

systems=naive_rag,adaptive_rag,dragin,search_o1,hiprag,stepsearch,arpo,aepo_forks
"$venv/bin/boundary-jax" sweep --output="$folder/systems" --configs="grpo,saas,akbe,counterfactual,$systems"

configs=counterfactual
for change in span_weight=0 decision_weight=0 explore=1 greedy_share=0; do
  configs+=",counterfactual method.$change"
done
signals="'preference','probability','evidence','decoding',"
for name in preference probability evidence decoding; do
  configs+=",\"no_$name=counterfactual method.signals=(${signals/"'$name',"/})\""
done
"$venv/bin/boundary-jax" sweep --output="$folder/counterfactual" --configs="$configs" --seeds=14,15,16 \
  --config.token_budget=200000 --config.steps=1000 --config.validation.every=1000

mkdir -p "$results"/{joint,systems,counterfactual}
cp "$folder"/counterfactual/{tables.md,scores.csv} "$results/counterfactual"
cp "$folder"/systems/{tables.md,scores.csv} "$results/systems"
cp "$folder"/papers/{tables.md,scores.csv,training.png,overview.png,sensitivity.png} "$results"
cp "$folder"/joint/{tables.md,scores.csv} "$results/joint"
