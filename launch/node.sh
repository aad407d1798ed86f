#!/usr/bin/env bash
# usage: launch/node.sh --config=CONFIG --workdir=DIR [--config.FIELD=VALUE ...] [FLAG ...]
#        launch/node.sh --check [FLAG ...]
#
# Installs, downloads, starts the retriever and the SGLang servers, and trains. The same command resumes.
#
#   --check                Try this node in minutes, on a tiny model of its own, and say what failed
#   --dry-run              Print the commands, and change nothing
#   --setup                Only install and download. It needs no GPU
#   --eval                 Do not train: score the run on data.test, into DIR/test.json
#   --eval_flag=FLAG       Goes to `eval`, as in --eval_flag=--step=100. It may be repeated
#   --device=gpu|cpu|tpu   Default: gpu, all of them or those in CUDA_VISIBLE_DEVICES
#   --layout=shared|split  Trainer and servers share every GPU (the default), or get half of the GPUs each
#   --trainer_share=X      Of each GPU's memory. Default: 0.6 shared, 0.9 split
#   --server_share=X       The same for a server and its part of the index. Default: 0.3 shared, 0.8 split
#   --server_tp=N          GPUs to a server. Default: 2
#   --server_flag=FLAG     Goes to SGLang, as in --server_flag=--max-running-requests=64. It may be repeated
#   --restarts=N           How often each server is started again after a crash. Default: 3
#   --port=N               The first of a row of ports. Default: 30000
#   --wait=SECONDS         For the retriever or a server to start. Default: 1800
#   --grace=SECONDS        For the trainer to finish its step and save, after a signal. Default: 600
#   --nopreflight          Skip the checks of driver, nvcc, glibc, disk and shared memory
#   --hosts=A,B --node=I   One node of several, counted from 0. slurm.sh passes these
#
# VENV and SGLANG_VENV name the two environments, and PYTHON and SGLANG_PYTHON their interpreters.
# See docs/launch.md.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
show_help "$@"

device=gpu engine=sglang dry_run='' setup='' eval='' check='' preflight=1
for argument; do
  case $argument in
    --device=*) device=${argument#*=} ;;
    --config.rollout.engine=*) engine=${argument#*=} ;;
    --device | --config.rollout.engine) fail "write $argument=VALUE" ;;
    --dry-run) dry_run=1 ;;
    --setup) setup=1 ;;
    --eval) eval=1 ;;
    --check) check=1 ;;
    --nopreflight) preflight='' ;;
  esac
done
[[ $device =~ ^(gpu|cpu|tpu)$ ]] || fail "--device must be gpu, cpu or tpu, not $device"
[[ ! $check || ! $dry_run$setup$eval ]] || fail "--check does not go with --dry-run, --setup or --eval"
[ "$device" != tpu ] || engine=jax
venv=${VENV:-${launch%/*}/.venvs/trainer-$device} sglang_venv=${SGLANG_VENV:-${launch%/*}/.venvs/sglang-$device}

at_least() { [[ $1 =~ ^[0-9] ]] && printf '%s\n' "$2" "$1" | sort --version-sort --check=quiet; }

# With --check, the stage that is under way is reported as passed when the next begins, or as failed on an exit.
stage=''
begin() {
  [[ ! $check || ! $stage ]] || echo "passed   $stage"
  stage=$1
}
[ ! "$check" ] || trap 'echo "FAILED   $stage: the error above has the remedy"' EXIT

# Before minutes go into installing what could not run. node.py checks the room for the run.
if [[ $preflight && ! $dry_run ]]; then
  begin "find the system's libraries"
  glibc=$(getconf GNU_LIBC_VERSION) || true
  if [ "$engine" = sglang ] && ! at_least "${glibc#glibc }" 2.34; then
    fail "SGLang needs glibc 2.34 or later, and this system has ${glibc:-none}; use a newer system or container"
  fi
  if [[ $device = gpu && ! $setup ]]; then
    begin "find the GPUs and their driver"
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader) ||
      fail "nvidia-smi finds no GPU; to try this script without one, pass --device=cpu"
    driver=${driver%%$'\n'*}
    at_least "$driver" 580 || fail "CUDA 13 needs NVIDIA driver 580 or later, and this node has $driver"
  fi
fi

# An environment that exists is used as it is, unless this script was stopped while making it.
make_environment() {
  local folder=$1 installer=$launch/$2 needed=3 free
  [[ -x $folder/bin/python && ! -e $folder/unfinished ]] && return
  show "$installer" "$folder" "$device"
  [ "$dry_run" ] && return
  mkdir -p "$folder"
  [ "$device" != gpu ] || needed=15
  free=$(df --output=avail --block-size=1G "$folder" | tail -n 1)
  [[ ! $preflight ]] || ((free >= needed)) || fail "$folder needs $needed GB, and its disk has $((free)) GB free"
  touch "$folder/unfinished"
  setsid "$installer" "$folder" "$device" &
  trap 'kill -- "-$!"; exit 1' HUP INT TERM
  wait "$!" || fail "could not make $folder; the same command tries again"
  trap - HUP INT TERM
  rm "$folder/unfinished"
}
begin "install the environments"
make_environment "$venv" install_trainer.sh
[ "$engine" != sglang ] || make_environment "$sglang_venv" install_sglang.sh

if [[ $preflight && ! $dry_run && $device = gpu && $engine = sglang ]]; then
  begin "build a kernel with nvcc"
  if ! "$launch/check_nvcc.sh" "$sglang_venv"; then
    [ "$setup" ] || exit 1
    echo "${0##*/}: going on, since this may be a login node; run --check where the servers will be." >&2
  fi
fi

python=$venv/bin/python
if [[ $dry_run && ! -x $venv/bin/boundary-jax ]]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import boundary_jax.config' 2>/dev/null; then
    echo "# The other commands depend on the config. To see them, run with --setup first, or set VENV."
    exit 0
  fi
elif [ ! -x "$venv/bin/boundary-jax" ]; then
  fail "boundary-jax is not installed in $venv; set VENV to another environment, or to a new folder"
fi
begin ''
program=$launch/node.py
[ ! "$check" ] || program=$launch/check.py
exec "$python" "$program" "$@" --device="$device" --engine="$engine" --venv="$venv" --sglang_venv="$sglang_venv"
