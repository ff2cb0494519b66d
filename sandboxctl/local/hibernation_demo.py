"""`sandboxctl demo hibernate`. It uses the official SDK, as an agent would."""

import asyncio
import contextlib
import textwrap
from typing import Any

import click

from api import (
    IdleRules,
    Key,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    Resource,
    Sandbox,
    SandboxActivity,
    SandboxPolicy,
    SandboxPolicySpec,
    SetupError,
)
from api.client.apply import apply
from api.clock import utc_now
from api.model import to_json
from api.sandboxes import names
from api.yaml import to_yaml
from sandboxctl.install.sample import sample_pool
from sandboxctl.local.demo import HOME, TIMEOUT_SECONDS, LocalDemo, shown, step
from sandboxctl.overview import overview, wide_console

_RULES = IdleRules(suspend_after="3s", archive_after="10s", delete_after="1h")
_POLICY = "thrifty"
_FINGERPRINT = "sha256sum data | cut -c1-16"


class HibernationDemo(LocalDemo):
    async def run(self) -> None:
        self.require_real_node("moves real files")
        with contextlib.ExitStack() as stack:
            with step("Putting a pool under a policy with idle rules"):
                await self._set_up()
            click.echo(textwrap.indent(to_yaml([{"idle": to_json(_RULES)}]), "    "), nl=False)
            sdk = await self.sdk(stack)
            with step("Claiming a sandbox with the official SDK"):
                self._handle: Any = await asyncio.to_thread(sdk.create_sandbox, _POLICY, HOME)
            stack.callback(self._handle.close_connection)
            self._key = Key(HOME, self._handle.sandbox_id)
            await self._hibernate_and_wake()

    async def _hibernate_and_wake(self) -> None:
        write = f"head -c 20000000 /dev/urandom > data && {_FINGERPRINT}"
        written = await self._run("Writing 20 MB, and taking its fingerprint", write)
        await self._leave_until("Suspended", "its pod goes", Pod)
        await self._check("Calling it again: the request waits for a new pod", written)
        await self._leave_until("Archived", "its volume goes to S3", PersistentVolumeClaim)
        await self._show_status()
        await self._check("Calling it again, on the same handle", written)
        await self._show_status()
        with step("Lowering deleteAfter to 10s, and leaving it until it goes, with its archive"):
            sooner = {"spec": {"idle": {"deleteAfter": "10s"}}}
            await self.client.patch(SandboxPolicy, Key(HOME, _POLICY), sooner)
            await self.cluster.wait_for("its deletion", self._is_deleted)
        click.echo("\n  Files came back each time. Running programs and their memory do not.\n")

    async def _set_up(self) -> None:
        metadata = ObjectMeta(name=_POLICY, namespace=HOME)
        await self.client.create(
            SandboxPolicy(metadata=metadata, spec=SandboxPolicySpec(idle=_RULES))
        )
        template, pool = sample_pool()
        template["metadata"] = {"name": _POLICY, "labels": {names.POLICY: _POLICY}}
        pool["metadata"] = {"name": _POLICY}
        pool["spec"] = {"replicas": 1, "sandboxTemplateRef": {"name": _POLICY}}
        for manifest in (template, pool):
            await apply(self.client, manifest, HOME)
        await self.until_full(_POLICY)

    async def _run(self, title: str, command: str) -> str:
        run = self._handle.commands.run
        return await shown(title, asyncio.to_thread(lambda: run(command, TIMEOUT_SECONDS).stdout))

    async def _check(self, title: str, written: str) -> None:
        if await self._run(title, _FINGERPRINT) != written:
            raise SetupError("the files came back changed", "Please report this as a bug.")

    async def _leave_until(self, state: str, what: str, lost: type[Resource]) -> None:
        async def has_arrived() -> bool:
            activity = await self.client.get(SandboxActivity, self._key)
            owned = (obj.controller_key(Sandbox) for obj in await self.client.list(lost, HOME))
            return activity.status.state == state and self._key not in owned

        with step(f"Leaving it alone until {what}"):
            await self.cluster.wait_for(f"state {state}", has_arrived)

    async def _is_deleted(self) -> bool:
        return await self.client.find(Sandbox, self._key) is None

    async def _show_status(self) -> None:
        activity, console = await self.client.get(SandboxActivity, self._key), wide_console()
        with console.capture() as table:
            console.print(overview([activity], HOME, utc_now()))
        click.echo(textwrap.indent(table.get(), "    "), nl=False)
