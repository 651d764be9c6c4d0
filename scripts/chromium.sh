#!/usr/bin/env bash
# Sees to it that a browser is on PATH, for the dashboard's tests. As root on Debian it installs one.
set -euo pipefail

if command -v chromium chromium-browser google-chrome >/dev/null; then
  exit
fi
if [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null; then
  echo "the dashboard's tests need a browser: install Chromium" >&2
  exit 1
fi
apt-get -qq update
DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends chromium fonts-dejavu-core >/dev/null
