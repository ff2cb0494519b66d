"""ResourceQuotas, for tests."""

from api.client.client import collection_path
from controller.shortform.namespaces import ResourceQuota
from tests.support import pod_template


async def set_quota(env, hard):
    await env.apply(
        f"{{apiVersion: v1, kind: ResourceQuota, metadata: {{name: q}}, spec: {{hard: {hard}}}}}"
    )
    path = f"{collection_path(ResourceQuota.info, env.namespace)}/q"
    await env.eventually(
        lambda: env.client.request("GET", path),
        lambda q: q["status"].get("used", {}).keys() == q["spec"]["hard"].keys(),
    )


def limited(**limits):
    return pod_template(container={"resources": {"limits": limits}})
