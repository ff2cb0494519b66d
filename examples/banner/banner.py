"""A whole controller: each Banner is published as a ConfigMap."""

import argparse

import uvloop

from api import Condition, ConfigMap, Model, Resource, SetupError, Status
from controller import Context, Controller, Election, LeadershipLost, Manager, child_of


class BannerSpec(Model):
    text: str
    """What the banner says."""


class Banner(Resource, group="demo.example.com", version="v1"):
    spec: BannerSpec
    status: Status = Status()


async def reconcile(banner: Banner, ctx: Context) -> None:
    await ctx.ensure(ConfigMap(metadata=child_of(banner), data={"text": banner.spec.text}))
    await ctx.set_condition(banner, Condition.true("Ready", reason="Published"))


banners = Controller(Banner, reconcile, owns=[ConfigMap])

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubeconfig")
    parser.add_argument("--namespace")
    parser.add_argument("--elect", action=argparse.BooleanOptionalAction, default=True)
    flags = parser.parse_args()
    lease = Election("banner", flags.namespace) if flags.elect else None
    manager = Manager(flags.kubeconfig, namespace=flags.namespace, lease=lease)
    manager.add(banners)
    try:
        uvloop.run(manager.run())
    except (SetupError, LeadershipLost) as error:
        raise SystemExit(str(error)) from None
