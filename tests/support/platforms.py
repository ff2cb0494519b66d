"""Stand-ins for what other people's clusters do."""

import contextlib

from api.client.apply import apply, delete_manifest
from controller.platform import api_groups
from envtest.node.plan import NODE_NAME


@contextlib.asynccontextmanager
async def serving_group(env, group):
    """As the CRDs of a platform do."""
    version = {"name": "v1", "served": True, "storage": True}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"signs.{group}"},
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": {"kind": "Sign", "plural": "signs"},
            "versions": [version | {"schema": {"openAPIV3Schema": {"type": "object"}}}],
        },
    }
    await apply(env.client, crd)
    try:
        await env.eventually(lambda: api_groups(env.client), lambda groups: group in groups)
        yield
    finally:
        await delete_manifest(env.client, crd)
        await env.eventually(lambda: api_groups(env.client), lambda groups: group not in groups)


@contextlib.asynccontextmanager
async def node_annotated(cluster, annotations):
    """These choose how the real node's firewall behaves."""
    annotate = ("annotate", "--overwrite", "node", NODE_NAME)
    await cluster.kubectl(*annotate, *(f"{key}={value}" for key, value in annotations.items()))
    try:
        yield
    finally:
        await cluster.kubectl(*annotate, *(f"{key}-" for key in annotations))
