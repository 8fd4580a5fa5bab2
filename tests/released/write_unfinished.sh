#!/usr/bin/env bash
# usage: write_unfinished.sh BIN   (as root; BIN has the release's `stepwell` and `python`)
# Writes tests/released/VERSION-unfinished.tar.xz, a store with all that three killed runs leave:
# one of forks, one with a job, and an exported one. It is never written again.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

# A store names the machine and the folder that it was written in.
if [ "$(hostname)" != example ]; then
  exec unshare --uts --mount --net bash -c 'hostname example && mount -t tmpfs none /srv && "$@"' - "$0" "$@"
fi
export PATH=$1:$PATH
cp -r "$here/unfinished" /srv/project
cd /srv/project
touch /srv/hold

# All processes in a namespace are killed at once when its first one ends, as in a power cut.
killed() {
  unshare --pid --fork --mount-proc bash -c \
    '"$@" & timeout 60 bash -c "until rm /srv/held 2>/dev/null; do sleep 1; done" && sleep 2' - "$@"
}
killed stepwell run pipeline.py --no-cache --label how=forks
killed stepwell run pipeline.py --no-cache --label how=job --profile job
stepwell export azureml pipeline.py -o job.yaml --profile export --label how=export
killed env AZUREML_ROOT_RUN_ID=exported python -c '
import re, subprocess, tempfile
from ruamel.yaml import YAML

spec = YAML(typ="safe").load(open("job.yaml"))
for job in spec["jobs"].values():
    given = lambda found: spec["inputs"].get(found[2]) or tempfile.mkdtemp(dir="/srv")
    command = re.sub(r"\$\{\{(\w+)\.(\w+)\}\}", given, job["command"])
    subprocess.run(["bash", "-c", command], cwd=tempfile.mkdtemp(dir="/srv"), check=True)
'
rm store/_store/local/digests-*
tar -C store --sort=name --owner=0 --group=0 -cJf "$here/$(stepwell --version | cut -d' ' -f2)-unfinished.tar.xz" .
