"""A real mutating webhook on loopback, for the pods of one test."""

import base64
import contextlib
import json

from aiohttp import web

from api import ApiError
from api.client.apply import apply, delete_manifest
from envtest.pki import Authority
from tests.support import serving, serving_tls


@contextlib.asynccontextmanager
async def mutating_pods(env, folder, *operations, mutate=None, **hook):
    """Applies these JSON Patch operations to each new pod, or those that `mutate(pod)` gives."""
    called = []

    async def review(request):
        called.append(asked := await request.json())
        pod = asked["request"]["object"]
        patch = (
            [] if pod["metadata"].get("name") == "probe" else mutate(pod) if mutate else operations
        )
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        answer = {"uid": asked["request"]["uid"], "allowed": True}
        answer |= {"patchType": "JSONPatch", "patch": encoded}
        return web.json_response(
            {"apiVersion": asked["apiVersion"], "kind": asked["kind"], "response": answer}
        )

    async def is_called():
        pod = {"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
        with contextlib.suppress(ApiError):
            path = f"/api/v1/namespaces/{env.namespace}/pods"
            await env.client.request("POST", path, pod, params={"dryRun": "All"})
        return called

    authority = Authority(folder)
    async with serving(review, serving_tls(authority, "127.0.0.1")) as port:
        trusted = authority.certificate("ca").read_bytes()
        configuration = _configuration(env.namespace, port, trusted, hook)
        try:
            await apply(env.client, configuration)
            await env.eventually(is_called)
            yield
        finally:
            await delete_manifest(env.client, configuration)


def _configuration(namespace, port, authority, more):
    hook = {
        "name": "pods.test.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Ignore",
        "clientConfig": {
            "url": f"https://127.0.0.1:{port}/",
            "caBundle": base64.b64encode(authority).decode(),
        },
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "rules": [
            {
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "operations": ["CREATE"],
                "resources": ["pods"],
            }
        ],
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": namespace},
        "webhooks": [hook | more],
    }
