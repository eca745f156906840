#!/usr/bin/env bash
# Installs the wheel, and then the git repository, in a clean environment away from the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# From a copy, since setuptools would take stale files from the checkout's build folder.
mkdir source
tar -C "$root" -c --exclude '*.egg-info' --exclude __pycache__ src pyproject.toml README.md LICENSE .gitignore | tar -C source -x
"$root/.venv/bin/python" -m venv clean
git -C source init --quiet && git -C source add --all
git -C source -c user.name=check -c user.email=check@localhost commit --quiet --message check
git clone --quiet --bare source repository.git
clean/bin/pip wheel --quiet --no-deps ./source
rm -r source
clean/bin/pip install --quiet --no-compile torch==2.13.0
clean/bin/pip install --quiet --no-compile crosstune-*.whl
export CROSSTUNE_HOME=$work/home
clean/bin/crosstune tune zoo:bert-tiny -o model.ct --trials 12
clean/bin/crosstune report model.ct -o report.html
clean/bin/crosstune export model.ct exported
clean/bin/crosstune doctor
clean/bin/pip uninstall --quiet --yes crosstune
clean/bin/pip install --quiet --no-compile "git+file://$work/repository.git"
clean/bin/crosstune tune zoo:bert-tiny -o model.ct --trials 0
