#!/usr/bin/env bash
# usage: launch/slurm.sh [--dry-run] [SBATCH OPTION ...] -- --config=CONFIG --workdir=DIR [FLAG OF node.sh ...]
#
# Installs and downloads here, then submits a job that runs node.sh on each node, offline. The default is
# --nodes=2 --gpus-per-node=8, whole nodes. 15 minutes before its time limit the job finishes its step, saves, and goes
# back in the queue, up to MAX_REQUEUES (20) times. See docs/launch.md for what the nodes must share.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
show_help "$@"

dry_run='' nodes=2 options=()
while [[ $# -gt 0 && $1 != -- ]]; do
  case $1 in
    --dry-run) dry_run=1 ;;
    --nodes=*) nodes=${1#*=} ;;
    --nodes | -N*) fail "write --nodes=N" ;;
    *) options+=("$1") ;;
  esac
  shift
done
[ $# -gt 1 ] || fail "put -- between the options of sbatch and the flags of node.sh"
shift
[[ $nodes =~ ^[1-9][0-9]*$ ]] || fail "--nodes must be a whole number above 0, not $nodes"
for argument; do [ "$argument" != --dry-run ] || dry_run=1; done
# Slurm shows a job's arguments to everyone, and a URL's query may hold a key.
arguments=()
for argument; do
  if [[ $argument == --config.retrieval.url=*\?* && $argument != *\?... ]]; then
    export RETRIEVAL_QUERY=${argument#*\?}
    argument="${argument%%\?*}?..."
  fi
  arguments+=("$argument")
done
set -- "${arguments[@]}"
submit=(sbatch --nodes="$nodes" "${options[@]}" "$launch/slurm_job.sh" "$launch" "$@")

if [ "$dry_run" ]; then
  show "$launch/node.sh" "$@" --setup
  show "${submit[@]}"
  hosts=$(seq --separator=, --format=node%g 0 $((nodes - 1)))
  for ((node = 0; node < nodes; node++)); do
    printf '\n# On node%d\n' "$node"
    "$launch/node.sh" "$@" --dry-run --hosts="$hosts" --node="$node"
  done
  exit 0
fi

command -v sbatch >/dev/null || fail "there is no sbatch here; run this on a Slurm login node"
"$launch/node.sh" "$@" --setup
# What would fail offline should fail now, and not after the wait in the queue.
HF_HUB_OFFLINE=1 "$launch/node.sh" "$@" --setup || fail "the job could not run offline"
exec "${submit[@]}"
