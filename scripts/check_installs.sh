#!/bin/bash
# Installs with each tool, from dist/ and from the last commit, outside the checkout; and runs a job.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
sources=("$root"/dist/*"$(uname -m)".whl "$root"/dist/*.tar.gz "git+file://$root")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv tools
tools/bin/pip install -q pipx uv
mkdir data
echo alpha >data/a
export PIPX_HOME=$work/home PIPX_BIN_DIR=$work/home/bin UV_TOOL_DIR=$work/home UV_TOOL_BIN_DIR=$work/home/bin

for source in "${sources[@]}"; do
    for tool in pip pipx uv; do
        case $tool in
        pip) tools/bin/python -m venv home && home/bin/pip install -q "$source" ;;
        pipx) tools/bin/pipx install -q "$source" ;;
        uv) tools/bin/uv tool install -q "$source" ;;
        esac
        home/bin/milkweed run --strict --quiet --cache home/cache --stats home/stats data -- grep -q alpha data/a
        grep -q '"bytes_from_source": 6' home/stats
        echo "$tool: $source"
        rm -rf home
    done
done
