#!/usr/bin/env bash
# usage: sglang_server.sh VENV gpu|cpu MODEL PORT [SGLANG FLAG ...]
# Becomes one SGLang server, on loopback unless a later --host says otherwise. It asks for $SGLANG_API_KEY, if set,
# and without one it takes no new weights.
set -euo pipefail
venv=${1:?usage: sglang_server.sh VENV gpu|cpu MODEL PORT [FLAG ...]} device=$2 model=$3 port=$4
shift 4

# Without these, SGLang's inner sockets listen on every interface.
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://$(mktemp -d)/store
export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE
export no_proxy=127.0.0.1,${no_proxy:-${NO_PROXY:-}} # It warms up by calling itself.
export PATH=$venv/bin:$PATH                          # It builds kernels with its own ninja.
flags=(--model-path "$model" --host 127.0.0.1 --port "$port" --grammar-backend none)
if [ "$device" = cpu ]; then
  unset PYTHONDONTWRITEBYTECODE SGLANG_USE_CPU_ENGINE
  export OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1
  flags+=(--device cpu --attention-backend torch_native --disable-overlap-schedule --sleep-on-idle)
  flags+=(--max-total-tokens 16384)
fi
[ -n "${SGLANG_API_KEY:-}" ] || exec "$venv/bin/python" -m sglang.launch_server "${flags[@]}" "$@"

# SGLang takes its key as a flag, which `ps` would show. Its output is filtered in case it prints the key.
hide_key() {
  trap '' INT TERM # It ends with the server's output.
  while IFS= read -r line || [ -n "$line" ]; do printf '%s\n' "${line//"$SGLANG_API_KEY"/[key]}"; done
}
with_key='import os, runpy, sys
sys.argv += [flag + os.environ["SGLANG_API_KEY"] for flag in ("--api-key=", "--admin-api-key=")]
runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)'
exec "$venv/bin/python" -u -c "$with_key" "${flags[@]}" "$@" > >(hide_key) 2>&1
