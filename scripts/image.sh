#!/usr/bin/env bash
# Builds deploy/Dockerfile around dist/flexor into dist/flexor-image.tar, with Docker or else buildah.
set -euo pipefail
cd "$(dirname "$0")/.."
tag=localhost/flexor:dev archive=dist/flexor-image.tar
rm -rf "$archive" dist/flexor-kernels
install -D -m 644 -t dist/flexor-kernels python/flexor/kernels/*.{py,so}

if docker info &>/dev/null; then
  docker build -q -t "$tag" -f deploy/Dockerfile dist
  exec docker save -o "$archive" "$tag"
fi

policy=()
if ! command -v buildah >/dev/null; then
  scripts/cluster.sh check || { echo "install Docker or buildah to build the image" >&2; exit 1; }
  prefix=$(scripts/cluster.sh tools)
  PATH=$prefix/bin:$PATH policy=(--signature-policy "$prefix/etc/containers/policy.json")
fi
storage=$(mktemp -d)
trap 'chmod -R u+w "$storage"; rm -rf "$storage"' EXIT
buildah=(buildah --root "$storage/root" --runroot "$storage/run" --storage-driver vfs)
"${buildah[@]}" build -q "${policy[@]}" --pull=never --isolation chroot -t "$tag" -f deploy/Dockerfile dist
"${buildah[@]}" push -q "${policy[@]}" "$tag" "docker-archive:$archive:$tag"
