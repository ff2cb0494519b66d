"""`sandboxctl demo egress`."""

import contextlib
import json
import secrets
import shlex
import textwrap

import click

from api import (
    Credential,
    Egress,
    EgressRule,
    Key,
    ObjectMeta,
    SandboxPolicySpec,
    Secret,
    ShortSandboxSpec,
)
from api.model import to_json
from api.sandboxes import names
from api.sandboxes.egress import GATEWAY
from api.yaml import to_yaml
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.local.demo import HOME, LocalDemo, shown, start_sandbox, step
from sandboxctl.local.origins import LocalOrigin, start_origin

_TRACKER = """
import http.server, os

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        given = self.headers["Authorization"]
        known = given == "Bearer " + os.environ["TOKEN"]
        self.send_response(200 if known else 401)
        self.end_headers()
        self.wfile.write(f"3 open issues. You sent the real token: {given}".encode())
"""
_CALL = """
import json, os, sys, urllib.request as http
token = {"Authorization": "Bearer " + os.environ["TOKEN"]}
try:
    response = http.urlopen(http.Request(sys.argv[2], headers=token, method=sys.argv[1]))
    print(response.status, response.read().decode())
except http.HTTPError as error:
    print(error.status, json.load(error)["detail"])
except OSError as error:
    print(str(error.reason).removeprefix("Tunnel connection failed: "))
"""


class EgressDemo(LocalDemo):
    async def run(self) -> None:
        self.require_real_node("sends real requests")
        token = f"tok_{secrets.token_hex(8)}"
        with step("Starting an issue tracker that wants a token, over HTTPS"):
            tracker = await start_origin(
                self.cluster, Key(HOME, "tracker"), _TRACKER, {"TOKEN": token}
            )
        with step(f"Storing its token, {token}, in a Secret"):
            metadata = ObjectMeta(name="tracker", namespace=HOME, labels={names.CREDENTIAL: "true"})
            await self.client.create(Secret(metadata=metadata, data={"token": token.encode()}))
        hosts = (tracker.host,)
        reading = EgressRule(
            name="read-issues", hosts=hosts, methods=("GET",), paths=("/issues/**",)
        )
        credential = Credential(variable="TOKEN", hosts=hosts, secret="tracker")
        rules = Egress(rules=(reading,), credentials=(credential,))
        with step("Declaring a sandbox that may read its issues, but create none"):
            policy = SandboxPolicySpec(egress=rules.replace(ca_bundle=tracker.ca_bundle))
            await start_sandbox(self.client, Key(HOME, "agent"), ShortSandboxSpec(policy=policy))
        click.echo(textwrap.indent(to_yaml([{"egress": to_json(rules)}]), "    "))
        await self._try_things(tracker)
        await self._show_the_log()

    async def _try_things(self, tracker: LocalOrigin) -> None:
        issues = f"https://{tracker.host}/issues"
        attempts = {
            "Looking for the token in the sandbox": "echo TOKEN=$TOKEN",
            "Reading the issues; the tracker echoes the token": _calling("GET", issues),
            "Creating an issue": _calling("POST", issues),
            "Calling a host that is not listed": _calling("GET", "https://elsewhere.test/"),
            "Going around the gateway": self.connecting_to(tracker.address, 8443),
        }
        for title, command in attempts.items():
            await shown(
                title, self.cluster.kubectl("exec", "-n", HOME, "agent", "--", "sh", "-c", command)
            )

    async def _show_the_log(self) -> None:
        log = await self.cluster.kubectl(
            "logs", "-n", NAMESPACE, "-l", f"app={GATEWAY}", "--tail=-1"
        )
        click.echo("The gateway's log:")
        for entry in sorted(map(json.loads, log.splitlines()), key=lambda entry: entry["ts"]):
            with contextlib.suppress(KeyError):
                click.echo("    {sandbox}: {decision} {method} {host}, by {rule}".format(**entry))
        click.echo()


def _calling(method: str, url: str) -> str:
    return shlex.join(["python", "-c", _CALL, method, url])
