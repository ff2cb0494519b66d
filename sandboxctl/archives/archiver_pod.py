"""Run an archiver pod, so that this machine needs neither a route to storage nor its keys."""

import contextlib
import json
import secrets
from dataclasses import dataclass

from api import NotFound, ObjectMeta, Pod, SetupError
from api.client.client import object_path
from api.model import Json
from api.sandboxes.images import pull_secret_field
from api.sandboxes.mesh import NO_MESH_ANNOTATIONS
from controller.hibernation.desired import CONTAINER, LABELS, archiver_spec, outcome_of
from controller.hibernation.executor import create_archiver
from sandboxctl.connection import Session
from sandboxctl.doctor.install import controller_image
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.output import printable
from sandboxctl.wait import wait_for

_REMEDIES = {
    "ArchiveMissing": "List them with `sandboxctl archives`.",
    "UnknownFormat": "Use the release that made it, or a later one.",
    "HelperFailed": "Name the controller's image with --image.",
}
_OTHERWISE = "docs/hibernation.md says what the storage and its Secret need."


@dataclass
class ArchiverPod:
    """Each `run` creates a pod for one job, returns its result, and deletes the pod."""

    session: Session
    image: str | None
    seconds: float

    async def run(self, *arguments: str) -> Json:
        client, namespace = self.session
        image, pull_secrets = self.image, list[str]()
        if image is None:
            image, pull_secrets = await controller_image(client, namespace, NAMESPACE)
        spec = archiver_spec(image, namespace, arguments) | pull_secret_field(pull_secrets)
        metadata = ObjectMeta(
            name=f"sandbox-archiver-{secrets.token_hex(4)}",
            namespace=namespace,
            labels=LABELS,
            annotations=NO_MESH_ANNOTATIONS,
        )
        pod = await create_archiver(client.create, Pod(metadata=metadata), spec)
        try:
            return await self._result(pod)
        finally:
            with contextlib.suppress(NotFound):
                await client.delete(pod, grace_seconds=0)

    async def _result(self, pod: Pod) -> Json:
        client = self.session.client
        try:
            pod = await wait_for(
                client, pod, lambda p: outcome_of(p) or p.trouble, self.seconds, "done"
            )
        except SetupError as error:
            raise SetupError(error.cause, "See `kubectl get events`, or raise --timeout.") from None
        if (outcome := outcome_of(pod)) is None:
            cause = f"the archiver pod cannot start: {printable(pod.trouble)}"
            raise SetupError(cause, _REMEDIES["HelperFailed"])
        if outcome.reason:
            raise SetupError(printable(outcome.message), _REMEDIES.get(outcome.reason, _OTHERWISE))
        path = f"{object_path(Pod.info, pod.key)}/log"
        log = await client.request("GET", path, params={"container": CONTAINER}, raw=True)
        result: Json = json.loads(log.splitlines()[-1])
        return result
