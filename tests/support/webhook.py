"""A real mutating webhook on loopback, for the pods of one test."""

import base64
import contextlib
import json
import ssl

from aiohttp import web

from api import ApiError
from api.client.apply import apply, delete_manifest
from envtest.control_plane import free_ports
from envtest.pki import Authority


@contextlib.asynccontextmanager
async def mutating_pods(env, folder, *operations):
    """Applies these JSON Patch operations to each new pod."""
    called = []

    async def review(request):
        called.append(asked := await request.json())
        patch = [] if asked["request"]["dryRun"] else operations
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

    authority, [port] = Authority(folder), free_ports(1)
    authority.issue("webhook", "webhook", hosts=["127.0.0.1"])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(authority.certificate("webhook"), authority.key("webhook"))
    runner = web.ServerRunner(web.Server(review), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    configuration = _configuration(env.namespace, port, authority.certificate("ca").read_bytes())
    try:
        await apply(env.client, configuration)
        await env.eventually(is_called)
        yield
    finally:
        await delete_manifest(env.client, configuration)
        await runner.cleanup()


def _configuration(namespace, port, authority):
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
        "webhooks": [hook],
    }
