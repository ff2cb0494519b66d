"""gVisor on the real node, for tests. Debian's runsc comes with no containerd shim of its own."""

import shlex
from pathlib import Path

PACKAGE = {"runsc": ("runsc",)}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "gvisor"},
    "handler": "gvisor",
}
CONTAINERD_CONFIG = """\
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.gvisor]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = {adapter}, Root = "/run/gvisor" }}
"""

# runc's shim waits for a host process for each container, and hands it the container's streams.
# Under gVisor there is none, so a stand-in holds the streams and ends as the container does.
# gVisor's own network stack refuses to start in the node's namespaces, hence --network=host.
_ADAPTER = r"""#!/bin/bash
runsc() { RUNSC --network=host "$@"; }

given=("$@")
container=${given[-1]}
record=/run/gvisor-stand-in.$container
while (($#)); do
  case $1 in
    --root) root=$2 ;;
    --bundle) bundle=$2 ;;
    --pid-file) pid_file=$2 ;;
    create | start | kill | exec) verb=$1; [[ $verb = exec ]] && break ;;
  esac
  shift
done

stand_in() {
  while runsc --root "$root" state "$container" 2>/dev/null | grep -q '"created"'; do
    sleep 0.1
  done
  [[ $(runsc --root "$root" wait "$container" 2>/dev/null) =~ exitStatus\":\ *([0-9]+) ]]
  exit "${BASH_REMATCH[1]:-137}"
}

if [[ $verb = create ]] && grep -q 'container-type":"container"' "$bundle/config.json"; then
  runsc "${given[@]}" || exit
  stand_in <&0 &
  printf %s $! | tee "$record" >"$pid_file"
elif [[ $verb = start && -e $record ]]; then
  streams=/proc/$(<"$record")/fd
  rm "$record"
  runsc "${given[@]}" <"$streams/0" >"$streams/1" 2>"$streams/2"
elif [[ $verb = kill ]]; then
  said=$(runsc "${given[@]}" 2>&1) && exit
  echo "${said/sandbox is not running/container not running}"
  exit 1
else
  exec RUNSC --network=host "${given[@]}"
fi
"""


def adapter(runsc: Path) -> str:
    """A script that lets runc's shim drive runsc."""
    return _ADAPTER.replace("RUNSC", shlex.quote(str(runsc)))
