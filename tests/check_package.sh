#!/usr/bin/env bash
# Install the committed project away from its checkout, as a user would, and use it.
# PYTHON names the interpreter. TORCH_PYTHON may name one that already has torch, to save a download.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export MESHWRIGHT_CACHE=$scratch/cache XDG_CACHE_HOME=$scratch/user-cache

plans() {
    "$1/bin/mw" --version
    "$1/bin/meshwright" plan --model llama-3-70b --flow ppo --gpus 128 --html plan.html | grep Proved
}

echo "== From a git URL, with the base install"
"$python" -m venv base
empty_mib=$(du -sm base | cut -f1)
base/bin/pip install -q "git+file://$root"
added_mib=$(($(du -sm base | cut -f1) - empty_mib))
echo "It adds $added_mib MiB, of at most 350, to the $empty_mib MiB of an empty environment."
test "$added_mib" -le 350
base/bin/python -c 'import importlib.util as u; assert not u.find_spec("torch")'
plans base

echo "== From a wheel, with the train extra"
base/bin/pip wheel -q --no-deps -w wheels "git+file://$root"
wheel=$(echo wheels/*.whl)
base/bin/python -m zipfile -l "$wheel" | grep meshwright/py.typed
"${TORCH_PYTHON:-$python}" -m venv ${TORCH_PYTHON:+--system-site-packages} train
train/bin/pip install -q "$(grep '^torch==' "$root/constraints.txt")"
train/bin/pip install -q "${wheel}[train]"
plans train
cp "$root"/examples/quickstart.* .
train/bin/mw run quickstart.yaml | tail -n 1
train/bin/mw report --html report.html | grep loss
