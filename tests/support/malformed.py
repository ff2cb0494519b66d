"""An object that the API server stores, and that Python cannot decode."""

import json

import msgspec

from api.client.client import collection_path
from tests.support import pod_template, sandbox


async def create_malformed_sandbox(env, name):
    obj = sandbox(name, {"namespace": env.namespace}, pod_template=pod_template(unknown="DEEP"))
    body = json.dumps(obj.manifest()).replace('"DEEP"', "[" * 2000 + "]" * 2000)
    path = collection_path(obj.info, env.namespace)
    await env.client.request("POST", path, msgspec.Raw(body.encode()), raw=True)
    return obj
