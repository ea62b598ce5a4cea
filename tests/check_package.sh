#!/bin/sh
# Install from a wheel and from a git URL into a new environment outside the checkout, and train from each.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'chmod -R u+w "$folder"; rm -rf "$folder"' EXIT
cd "$folder"
"${PYTHON:-python3}" -m venv env
git clone -q "$checkout" source
env/bin/pip wheel -q --no-deps ./source

for origin in rlloss-*.whl "git+file://$checkout"; do
    env/bin/pip install -q "$origin"
    package=$(echo env/lib/python*/site-packages/rlloss)
    # Root may write anywhere, so a file also stands where Numba would keep its cache, and the home folder is a file too.
    rm -rf "$package/functional/kernels/__pycache__" runs
    touch "$package/functional/kernels/__pycache__" home
    chmod -R a-w "$package"
    HOME="$folder/home" XDG_CACHE_HOME="$folder/home" env/bin/rlloss train ppo --env CartPole-v1 --frames 4096 --no-progress
    env/bin/python -c "import rlloss.plots; rlloss.plots.plot_learning_curves({})" 2>&1 | grep 'pip install "\.\[plot\]"'
    chmod -R u+w "$package"
    rm "$package/functional/kernels/__pycache__"
    env/bin/pip uninstall -q -y rlloss
done
