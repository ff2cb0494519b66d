"""Run the banner controller under every fault: python banner_faults.py"""

import sys
from collections.abc import Iterator
from pathlib import Path

from banner import Banner, BannerSpec

from api import ConfigMap, ObjectMeta
from envtest import Campaign, History, Launch, Trial, Workload, run_campaign


def command(launch: Launch) -> list[str | Path]:
    program = Path(__file__).with_name("banner.py").absolute()
    scope = [f"--kubeconfig={launch.kubeconfig}", f"--namespace={launch.namespace}"]
    return [sys.executable, program, *scope, "--elect" if launch.elect else "--no-elect"]


async def publish(env: Trial) -> None:
    banner = await env.create(Banner(metadata=ObjectMeta(name="hi"), spec=BannerSpec(text="one")))
    await env.until(banner, lambda b: b.status.holds("Ready"))


def ready_means_published(history: History) -> Iterator[str]:
    for step, world in history.replay(Banner):
        ready = step.obj.status.holds("Ready") and not history.deleted_by_test(step)
        if ready and world.get(ConfigMap, step.obj.key) is None:
            yield f"Ready with no page: {step}"


campaign = Campaign(
    command, [Banner, ConfigMap], [Workload("publish", publish)], invariants=[ready_means_published]
)

if __name__ == "__main__":
    sys.exit(run_campaign(campaign, crds=[Banner]))
