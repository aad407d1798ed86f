#!/usr/bin/env bash
# usage: launch/test.sh [--all] [PYTEST ARGUMENT ...]
#
# Installs the project in a virtual environment of its own, then runs ruff, import-linter, mypy and pytest.
# --all adds the slow tests: SGLang, which it installs, the browser, notebooks, faults and packaging. It needs
# `chromium` on the PATH, or else Playwright's own. VENV and SGLANG_VENV name the environments, and PYTHON and
# SGLANG_PYTHON their interpreters.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
cd "$launch/.."

venv=${VENV:-.venv}
if [ ! -x "$venv/bin/python" ]; then
  python=$(project_python)
  "$python" -m venv "$venv"
fi
"$venv/bin/python" -m pip install --quiet --editable '.[test]'

selection=(-m 'not slow')
if [ "${1:-}" = --all ]; then
  shift
  selection=()
  export BOUNDARY_JAX_TEST_SGLANG=${SGLANG_VENV:-$PWD/.venvs/sglang-cpu}
  launch/install_sglang.sh "$BOUNDARY_JAX_TEST_SGLANG" cpu
  command -v chromium >/dev/null || "$venv/bin/playwright" install chromium
fi

"$venv/bin/ruff" check .
"$venv/bin/ruff" format --check .
"$venv/bin/lint-imports" --no-cache
"$venv/bin/mypy"
OMP_NUM_THREADS=1 "$venv/bin/python" -m pytest --numprocesses=2 --dist=loadfile "${selection[@]}" "$@"
