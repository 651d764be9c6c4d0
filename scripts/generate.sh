#!/usr/bin/env bash
# Writes the files that are generated from the code and the chart. With --check, fails if they are out of date.
set -euo pipefail
cd "$(dirname "$0")/.."
mode=${1:-}

emit() {
  if [[ $mode != --check ]]; then
    cat >"$1"
  elif ! diff -u "$1" - | head -40; then
    echo "$1 is out of date: run \`make generate\`" >&2
    exit 1
  fi
}

crd() {
  echo "# Generated from crates/api by \`make generate\`."
  .venv/bin/flexor crd "$@"
}

job=$(crd)
plan=$(crd --scale-plan)
emit charts/flexor/files/elasticjobs.yaml <<<"$job"
emit charts/flexor/files/scaleplans.yaml <<<"$plan"
emit deploy/crds.yaml <<<"$job"$'\n---\n'"$plan"

reference=$(.venv/bin/python scripts/reference.py .venv/bin/flexor </dev/null)
emit docs/reference.md <<<"$reference"

operator=$(scripts/tool.sh helm template flexor charts/flexor --namespace flexor-system --skip-tests --set crds.install=false)
emit deploy/operator.yaml <<END
# Generated from charts/flexor by \`make generate\`. Apply crds.yaml first.
apiVersion: v1
kind: Namespace
metadata:
  name: flexor-system
$operator
END
