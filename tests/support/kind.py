"""The real node, dressed as a kind cluster: its context's name, and the command `kind`."""

import os

import yaml

from tests.support import BIN

CONTEXT = "kind-trial"


def as_kind(cluster, folder, docker=None):
    """The environment of someone who has made it. `docker` is a script in place of Docker."""
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["contexts"][0]["name"], config["current-context"] = CONTEXT, "production"
    (folder / "config").write_text(yaml.dump(config))
    scripts = {
        "kind": f"""
            [ "$1 $2 $3 $4" = "load docker-image --name trial" ] || exit 2
            rm -f {folder}/image.tar && docker save -o {folder}/image.tar "$5" &&
            {BIN}/sandboxctl load --dir {cluster.kubeconfig.parent} {folder}/image.tar
        """,
        **({"docker": docker} if docker else {}),
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return os.environ | {
        "KUBECONFIG": str(folder / "config"),
        "PATH": f"{folder}:{os.environ['PATH']}",
    }
