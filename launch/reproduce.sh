#!/usr/bin/env bash
# usage: launch/reproduce.sh bapo|saas|akbe --output=DIR [--variant=NAME] [--judge_url=URL --judge_model=NAME] [FLAG ...]
#
# Trains a paper's method and its GRPO baseline, evaluates both as the paper does, and prints its table beside ours.
# The variant is by default the backbone of the paper's main table. Other flags go to node.sh. The same command resumes.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
show_help "$@"

paper=$1
shift
case $paper in
  bapo) variant=qwen2.5-7b baseline=(grpo) method=(bapo) ;;
  saas) variant=qwen2.5-7b baseline=(fixed_search_penalty --config.method.alpha=0) method=(saas) ;;
  akbe) variant=qwen3-4b baseline=(em_grpo) method=(akbe_grpo) ;;
  *) fail "the paper must be bapo, saas or akbe, not $paper" ;;
esac
output='' device=gpu flags=() for_eval=()
for argument; do
  case $argument in
    --output=*) output=${argument#*=} ;;
    --variant=*) variant=${argument#*=} ;;
    --judge_*) for_eval+=("--eval_flag=$argument") ;;
    --device=*) device=${argument#*=} ;;&
    *) flags+=("$argument") ;;
  esac
done
[ "$output" ] || fail "pass --output=DIR"

train_and_evaluate() {
  local command=("$launch/node.sh" --workdir="$output/$1" --config="$2:$variant" "${@:3}" "${flags[@]}")
  "${command[@]}"
  "${command[@]}" --eval "${for_eval[@]}"
}
if [ -e "$output/table.txt" ] && [ ! -e "$output/$paper/test.json" ]; then
  echo "$output/table.txt is not from this reproduction, which would overwrite it; choose another --output" >&2
  exit 1
fi
train_and_evaluate grpo "${baseline[@]}"
train_and_evaluate "$paper" "${method[@]}"
[[ " ${flags[*]} " != *" --dry-run "* ]] || exit 0

program=${VENV:-${launch%/*}/.venvs/trainer-$device}/bin/boundary-jax
"$program" report "$output/grpo" "$output/$paper" --output="$output/report.html"
"$program" table --paper="$paper" "$output/grpo/test.json" "$output/$paper/test.json" | tee "$output/table.txt"
