"""Runs the controller with one guard taken out."""

import sys

from api import Client, Sandbox, SandboxClaim, SandboxWarmPool
from controller import Context
from controller.claim import binding
from controller.runtime.leader_election import Elector
from tests.faults.launcher import launch


def unconditional_patches(matches):
    guarded = Client.patch

    def patch(client, kind, key, body, **options):
        if matches(kind, body):
            options.pop("if_version")
        return guarded(client, kind, key, body, **options)

    Client.patch = patch


def conditional_take():
    unconditional_patches(
        lambda kind, body: kind is Sandbox and "ownerReferences" in body.get("metadata", {})
    )


def conditional_commit():
    unconditional_patches(lambda kind, body: kind is SandboxClaim and "status" in body)


def conditional_pool_delete():
    guarded = Client.delete

    def delete(client, obj, **options):
        if obj.controller_key(SandboxWarmPool):
            options["if_unchanged"] = False
        return guarded(client, obj, **options)

    Client.delete = delete


def live_read_before_surplus_delete():
    async def by_the_cached_claim(claim, sandbox, ctx):
        return claim.sandbox_key != sandbox.key

    assert binding.names_another
    binding.names_another = by_the_cached_claim


def touch_before_second_commit():
    async def leave_it(ctx, obj):
        return obj

    assert Context.touch
    Context.touch = leave_it


def leadership_check():
    assert Elector.require_leadership
    Elector.require_leadership = lambda elector: None


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    launch(sys.argv[2:])
