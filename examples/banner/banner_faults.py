"""Run the banner controller under every fault: python banner_faults.py"""

from collections.abc import Iterator

from banner import Banner, BannerSpec, operator

from api import ConfigMap, ObjectMeta
from envtest import Campaign, History, Trial, Workload, run_campaign


async def publish(env: Trial) -> None:
    banner = await env.create(Banner(metadata=ObjectMeta(name="hi"), spec=BannerSpec(text="one")))
    await env.until(banner, lambda b: b.status.holds("Ready"))


def ready_means_published(history: History) -> Iterator[str]:
    for step, world in history.replay(Banner):
        ready = step.obj.status.holds("Ready") and not history.deleted_by_test(step)
        if ready and world.get(ConfigMap, step.obj.key) is None:
            yield f"Ready with no page: {step}"


campaign = Campaign.of(operator, Workload("publish", publish), invariants=[ready_means_published])

if __name__ == "__main__":
    raise SystemExit(run_campaign(campaign))
