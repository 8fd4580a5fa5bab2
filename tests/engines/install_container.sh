#!/usr/bin/env bash
# Install podman, Docker, an image registry and BusyBox. Does nothing when they are there.
set -euo pipefail

packages=(podman runc containernetworking-plugins docker-registry apache2-utils busybox-static)
PATH="$PATH:/usr/sbin" command -v dockerd >/dev/null || packages+=(docker.io)
dpkg -s "${packages[@]}" >/dev/null 2>&1 && exit
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
