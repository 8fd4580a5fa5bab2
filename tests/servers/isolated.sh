#!/usr/bin/env bash
# Run a command in private network and process namespaces: loopback works, nothing else can be
# reached, and whatever the command starts ends with it.
set -euo pipefail

[ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
PATH="$PATH:/usr/sbin:/sbin"
for tool in unshare ip; do
  command -v "$tool" >/dev/null || {
    echo "Isolating the servers needs Linux with '$tool' (util-linux and iproute2)." >&2
    exit 1
  }
done

namespaces=(--net --pid --fork --kill-child --mount-proc)
unshare "${namespaces[@]}" true 2>/dev/null || namespaces+=(--user --map-root-user)
unshare "${namespaces[@]}" true || {
  echo "Can't make namespaces: run as root, or allow unprivileged user namespaces." >&2
  exit 1
}
# The shell stays as process 1, to reap orphans and to let the command take signals as usual.
exec unshare "${namespaces[@]}" bash -c 'ip link set lo up && "$@"; exit $?' isolated "$@"
