import itertools

import pytest
from aiohttp import web
from monitor import Monitor, MonitorSpec, operator

from api import ObjectMeta
from envtest import Campaign, Workload

SHOP = Monitor(metadata=ObjectMeta(name="shop"), spec=MonitorSpec(url="https://shop.example.com"))


@pytest.fixture
async def checks(monkeypatch):
    """A stand-in for the service, on loopback. A check goes at its second DELETE."""
    held, ids = {}, itertools.count(1)

    async def handle(request):
        body, check = await request.json(), held.get(request.match_info.get("id"))
        tag = request.query.get("tag") or (body or {}).get("tag")
        tagged = [each for each in held.values() if each["tag"] == tag]
        if request.method == "POST":
            check = tagged[0] if tagged else {"id": str(next(ids)), **body}
            held[check["id"]] = check
        elif request.method == "PUT":
            check.update(body)
        elif request.method == "DELETE" and check:
            held.pop(check["id"]) if check.get("going") else check.update(going=True)
        return web.json_response(tagged if request.method == "GET" else check)

    app = web.Application()
    app.add_routes([web.route("*", "/checks", handle), web.route("*", "/checks/{id}", handle)])
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("UPTIME_URL", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield held
    await runner.cleanup()


async def test_a_check_is_made_put_right_and_removed(env, checks):
    manager = await env.start(operator)
    shop = await env.until(await env.create(SHOP), lambda found: found.status.holds("Ready"))
    await env.settled()

    checks[shop.status.check_id]["url"] = "https://elsewhere.example.com"
    env.clock.advance(300)
    await env.settled()
    assert [check["url"] for check in checks.values()] == [SHOP.spec.url]
    assert manager.metrics.registry.get_sample_value("monitor_repairs_total") == 1

    await env.delete(shop)
    await env.until_gone(shop)
    assert checks == {}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill@patch-monitors.1", "500@patch-monitors-status.1"])
async def test_a_fault_neither_doubles_a_check_nor_leaves_one(cluster, checks, fault):
    async def live_and_go(env):
        shop = await env.until(await env.create(SHOP), lambda found: found.status.holds("Ready"))
        assert len(checks) == 1
        await env.delete(shop)
        await env.until_gone(shop)
        assert checks == {}

    campaign = Campaign.of(operator, Workload("life", live_and_go))
    outcome = await campaign.run(cluster, f"life/{fault}")
    assert (outcome.struck, outcome.violations) == (True, []), outcome.evidence
