from banner import Banner, BannerSpec, operator
from banner_faults import campaign

from api import ConfigMap, ObjectMeta


async def test_a_banner_is_published_and_kept_in_step(env):
    await env.start(operator)

    banner = await env.create(Banner(metadata=ObjectMeta(name="hi"), spec=BannerSpec(text="one")))
    await env.until(banner, lambda b: b.status.holds("Ready"))
    [page] = await env.owned_by(banner, ConfigMap)
    assert page.data == {"text": "one"}

    await env.patch(banner, {"spec": {"text": "two"}})
    await env.until(page, lambda p: p.data == {"text": "two"})

    await env.delete(page)
    assert (await env.until_exists(ConfigMap, "hi")).data == {"text": "two"}


async def test_it_survives_a_crash_after_its_first_write(cluster):
    outcome = await campaign.run(cluster, "publish/kill@patch-configmaps.1")
    assert outcome.struck
    assert outcome.violations == [], outcome.evidence
