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

# Prints an interpreter of the first of these versions that is installed, unless the variable $1 names one.
find_python() {
  local variable=$1 version python
  shift
  if [ "${!variable:-}" ]; then
    echo "${!variable}"
    return
  fi
  for version; do
    # pyenv's shims run only the version that is asked for.
    if python=$(PYENV_VERSION=$version "python$version" -c 'import sys; print(sys.executable)' 2>/dev/null); then
      echo "$python"
      return
    fi
  done
  fail "found no python$1; install it (as with uv python install $1), or set $variable to its path"
}

project_python() { find_python PYTHON "$(<"$launch/../.python-version")"; }
