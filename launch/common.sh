# shellcheck shell=bash
# What the entry points share. It is sourced.

# shellcheck disable=SC2034
launch=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

fail() {
  echo "${0##*/}: error: $*" >&2
  exit 1
}

# Prints a command so that it can be pasted.
show() {
  local line
  printf -v line '%q ' "$@"
  echo "${line% }"
}

# A script's help is the comment that it begins with.
show_help() {
  local argument
  for argument in "${@:---help}"; do
    if [[ $argument = --help || $argument = -h ]]; then
      sed -n '2,/^[^#]/s/^# \?//p' "$0"
      exit $(($# ? 0 : 2))
    fi
  done
}

# Prints the interpreter that makes the environments for a device.
python_for() {
  local candidates=(python3 python3.12 python3.13) python
  [ ! "${PYTHON:-}" ] || candidates=("$PYTHON")
  for python in "${candidates[@]}"; do
    # JAX 0.11.1 begins at Python 3.12, and SGLang 0.5.23 has no wheel for 3.14.
    if [[ $1 != gpu || $("$python" --version 2>/dev/null) =~ ^Python\ 3\.1[23]\. ]]; then
      echo "$python"
      return
    fi
  done
  fail "GPUs need Python 3.12 or 3.13, and trying ${candidates[*]} found neither; install one" \
    "(apt install python3.12-venv, or uv python install 3.12), and set PYTHON to it"
}
