#!/usr/bin/env bash
# Install Kubernetes under .servers, with what its node needs. Does nothing when they are there.
set -euo pipefail

prefix="$(cd "$(dirname "$0")/../.." && pwd)/.servers/kubernetes"
version=1.34.3

packages=(containerd runc containernetworking-plugins iptables openssl)
packages+=(docker-registry apache2-utils busybox-static)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi

[ -x "$prefix/bin/kubelet" ] && exit
command -v micromamba >/dev/null || {
  echo "Can't install Kubernetes for the slow tests: micromamba isn't on PATH." >&2
  exit 1
}
rm -rf "$prefix"
micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
  etcd kubernetes-{server,node,client}="$version"
