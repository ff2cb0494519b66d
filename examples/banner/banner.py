"""A whole operator: each Banner is published as a ConfigMap."""

from api import Condition, ConfigMap, Model, Resource, Status
from controller import Context, Controller, Operator, child_of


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
operator = Operator("banner", crds=[Banner], controllers=[banners])

if __name__ == "__main__":
    operator.main()
