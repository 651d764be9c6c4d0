#!/usr/bin/env bash
# Runs helm, actionlint, shellcheck, prometheus or weed: the pinned build from conda-forge where micromamba is installed,
# and otherwise the one on PATH.
set -euo pipefail

declare -A PACKAGES=([helm]=kubernetes-helm=4.2.0 [actionlint]=actionlint [shellcheck]=shellcheck [weed]=seaweedfs
  [prometheus]=prometheus)
name=$1 prefix=${XDG_CACHE_HOME:-$HOME/.cache}/flexor-tools/$1

if command -v micromamba >/dev/null; then
  mkdir -p "$(dirname "$prefix")"
  {
    flock 9 # The linters and the tests may want a tool at once.
    [[ -x $prefix/bin/$name ]] || micromamba create -q -y -p "$prefix" -c conda-forge "${PACKAGES[$name]}" >&2
  } 9>"$prefix.lock"
fi
PATH=$prefix/bin:$PATH
command -v "$name" >/dev/null || { echo "$name is missing: install it, or micromamba to have it fetched" >&2; exit 1; }
exec "$@"
