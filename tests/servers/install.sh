#!/usr/bin/env bash
# Put MinIO and Azurite under .servers/bin. Does nothing when they are already there.
set -euo pipefail

servers="$(cd "$(dirname "$0")/../.." && pwd)/.servers"
mkdir -p "$servers/bin"

need() {
  command -v "$1" >/dev/null && return
  echo "Can't install $2 for the slow tests: $1 isn't on PATH. $3" >&2
  exit 1
}

if [ ! -x "$servers/bin/minio" ]; then
  if command -v minio >/dev/null; then
    ln -sf "$(command -v minio)" "$servers/bin/minio"
  else
    need micromamba MinIO "Install micromamba, or put a minio binary on PATH."
    rm -rf "$servers/minio"
    micromamba create --yes --quiet --prefix "$servers/minio" --channel conda-forge minio-server
    ln -sf ../minio/bin/minio "$servers/bin/minio"
  fi
fi

need node Azurite "Install Node.js."
if [ ! -x "$servers/bin/azurite-blob" ]; then
  need npm Azurite "Install Node.js with npm."
  npm install --no-audit --no-fund --loglevel error --prefix "$servers/azurite" azurite@3
  ln -sf ../azurite/node_modules/.bin/azurite-blob "$servers/bin/azurite-blob"
fi
