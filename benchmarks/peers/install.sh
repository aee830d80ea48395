#!/usr/bin/env bash
# A venv for each peer, in the folder $1. Run `make install` first. It needs Python 3.11 and 3.12.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

peer() {
  local venv=$folder/$1 python=$2
  shift 2
  "$python" -m venv "$venv"
  # pip, not uv: it honours a local CPU build.
  [[ $* != *torch* ]] || "$venv/bin/python" -m pip install --quiet --no-deps -c "$root/constraints-reference.txt" torch
  "$root/.venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv" "$@"
}

folder=$1
peer trl python3.11 -c "$root/constraints-reference.txt" torch trl
peer easydel python3.11 easydel==0.3.0 pillow torch
peer tunix python3.12 google-tunix==0.1.8
peer maxtext python3.12 --resolution lowest 'maxtext[tpu]==0.2.7'
