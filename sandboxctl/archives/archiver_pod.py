"""Run an archiver pod, so that this machine needs neither a route to storage nor its keys."""

import contextlib
import json
import secrets
from dataclasses import dataclass

from api import NotFound, ObjectMeta, Pod, SetupError
from api.client.client import object_path
from api.model import Json
from api.sandboxes import names
from controller.hibernation.desired import archiver_spec, outcome_of
from sandboxctl.connection import Session
from sandboxctl.doctor import controller_image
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
        image = self.image or await controller_image(client, namespace, NAMESPACE)
        spec = archiver_spec(image, namespace, arguments)
        name, labels = f"sandbox-archiver-{secrets.token_hex(4)}", {names.ARCHIVER: "true"}
        metadata = ObjectMeta(name=name, namespace=namespace, labels=labels)
        pod = await client.create(Pod(metadata=metadata), extra={"spec": spec})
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
        log = await client.request("GET", path, raw=True)
        result: Json = json.loads(log.splitlines()[-1])
        return result
