#!/usr/bin/env bash
#SBATCH --job-name=boundary-jax
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@900
#SBATCH --open-mode=append
# usage: sbatch slurm_job.sh LAUNCH_FOLDER [FLAG OF node.sh ...]
# The job that slurm.sh submits. Slurm runs a copy of this file, so it must be told where the others are.
set -euo pipefail
launch=$1
shift

# In the environment only, since other users can read a command line.
SGLANG_API_KEY=${SGLANG_API_KEY:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}
export SGLANG_API_KEY HF_HUB_OFFLINE=1
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd,)

# Slurm would signal the servers too, so this script tells the launcher of node 0, on which it runs, to save and end.
FIRST_NODE=$(mktemp)
export FIRST_NODE
out_of_time=''
trap 'rm -f "$FIRST_NODE"' EXIT
trap 'interrupted=1 out_of_time=1; kill "$(<"$FIRST_NODE")" || true' USR1
trap 'interrupted=1' TERM # The job must last while its nodes clean up.

# shellcheck disable=SC2016 # Each task expands its own number.
srun --ntasks-per-node=1 --export=ALL --cpu-bind=none --kill-on-bad-exit=1 --wait=0 --label \
  bash -c '((SLURM_PROCID)) || echo $$ >"$FIRST_NODE"; exec "$@" --node="$SLURM_PROCID"' \
  - "$launch/node.sh" "$@" --hosts="$hosts" &
interrupted=1
while [ "$interrupted" ]; do # A signal cuts a wait short.
  interrupted='' status=0
  wait "$!" || status=$?
done
if [[ $out_of_time && $status != 0 ]]; then
  if ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-20})); then
    scontrol requeue "$SLURM_JOB_ID" || echo "Slurm refused to requeue the job; submit it again to resume." >&2
  else
    echo "The job has been requeued $SLURM_RESTART_COUNT times; submit it again to resume." >&2
  fi
fi
exit "$status"
