#!/usr/bin/env bash
# Process 1 of a one-node cluster, in the folder that kubernetes_engine.py has filled. It needs
# mount, process and cgroup namespaces of its own, and takes everything along when it ends.
set -euo pipefail

address=$1 api_port=$2 etcd_port=$3 peer_port=$4
shift 4
[ $$ = 1 ] || { echo "This must be the first process of its own namespaces." >&2; exit 2; }

# The kubelet takes charge of all the cgroups that it sees, so it sees only those below ours.
umount --recursive /sys/fs/cgroup
mount -t sysfs sysfs /sys
for folder in /sys/fs/cgroup /run /var/lib /var/log; do mount -t tmpfs tmpfs "$folder"; done
for controller in "$@"; do
  mkdir "/sys/fs/cgroup/${controller#name=}"
  mount -t cgroup -o "${controller/name=/none,name=}" cgroup "/sys/fs/cgroup/${controller#name=}"
done

# It also sets these for the whole machine, unless it finds them so already.
pretend() {
  echo "$2" >"/run/${1##*/}"
  mount --bind "/run/${1##*/}" "/proc/sys/$1"
}
pretend kernel/keys/root_maxbytes 25000000
pretend kernel/keys/root_maxkeys 1000000
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0
mount --make-rshared /

serve() { "$@" >"$1.log" 2>&1 & }
trap exit TERM

etcd=http://127.0.0.1:$etcd_port
serve etcd --data-dir=/run/etcd --listen-client-urls="$etcd" --advertise-client-urls="$etcd" \
  --listen-peer-urls="http://127.0.0.1:$peer_port"
serve kube-apiserver --etcd-servers="$etcd" --advertise-address="$address" \
  --secure-port="$api_port" --tls-cert-file=tls.crt --tls-private-key-file=tls.key \
  --token-auth-file=tokens.csv --authorization-mode=RBAC \
  --service-account-key-file=tls.key --service-account-signing-key-file=tls.key \
  --service-account-issuer=stepwell-tests --service-cluster-ip-range=10.201.0.0/24 \
  --kubelet-preferred-address-types=InternalIP \
  --audit-policy-file=audit.json --audit-log-path=audit.log
serve containerd --config=containerd.toml

until [ -S containerd.sock ]; do sleep 0.1; done
for archive in *.tar; do
  ctr --address=containerd.sock --namespace=k8s.io images import "$archive"
  rm "$archive"
done
until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.25; done

control=(--kubeconfig=kubeconfig --leader-elect=false --secure-port=0)
serve kube-controller-manager "${control[@]}" --flex-volume-plugin-dir=/run/flex \
  --service-account-private-key-file=tls.key --root-ca-file=tls.crt
serve kube-scheduler "${control[@]}"
serve kubelet --config=kubelet.json --kubeconfig=kubeconfig --root-dir="$PWD/kubelet" \
  --cert-dir=/run/pki --hostname-override=node --node-ip="$address"
wait
