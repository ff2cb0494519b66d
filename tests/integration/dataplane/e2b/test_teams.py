"""Keys, their limits, the privacy of ports, and the wall between two teams."""

import asyncio
import re
import sys
from urllib.parse import urlsplit

import pytest

from api import ObjectMeta, SandboxClaim, SandboxKey
from dataplane.router.e2b.control import ROUTES
from envtest import Env
from tests.support import assert_one_line, ctl, in_seconds, run, said
from tests.support.e2b import AsyncSandbox, e2b, team_in
from tests.support.sandboxd import call

# It listens at the pod's own address, since every pod here has the same loopback.
SERVER = """
import http.server, json, sys
class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", "own=1; Domain=localhost")
        self.send_header("Set-Cookie", "sandbox_token=forged")
        self.end_headers()
        self.wfile.write(json.dumps({k.lower(): v for k, v in self.headers.items()}).encode())
    do_POST = do_GET
server = http.server.HTTPServer((sys.argv[1], 3000), Mirror)
print("up", flush=True)
server.serve_forever()
"""


async def serving(team, **asked):
    box, up = await team.create(**asked), asyncio.Event()
    await box.files.write("server.py", SERVER)
    command = f"{sys.executable} server.py {(await team.claim_of(box)).status.sandbox.pod_ips[0]}"
    running = await box.commands.run(command, background=True, on_stdout=lambda _: up.set())
    await up.wait()
    await running.disconnect()
    return box


async def link_to(team, box, port=3000, **asked):
    made = await team.call(
        "POST", f"/sandboxes/{box.sandbox_id}/links", json={"port": port, **asked}
    )
    return urlsplit(made.json["url"]).query


async def test_two_teams_are_apart_on_every_route(env):
    async with Env(env.cluster) as other, team_in(env) as ours, team_in(other) as theirs:
        ours.api = theirs.api = await ours.add_replica("--namespace=", home="default")
        mine, secret = await serving(ours), await serving(theirs, metadata={"whose": "theirs"})
        taken = await secret.create_snapshot("named", mode="filesystem")
        before = await theirs.claim_of(secret)

        # Control calls: theirs is as absent as one that never was, on each route that there is.
        absent = f"e{'0' * 32}"
        for route in ROUTES:
            method, pattern = route.split(" ")
            plain = re.sub(r"\(\?:(\w+)\|\w+\)", r"\1", pattern.replace("(?:/v2)?", "")).replace(
                "()", ""
            )
            for name in (secret.sandbox_id, taken.snapshot_id, "named", f"..%2F{other.namespace}"):
                told = []
                for each in (name, absent):
                    path = re.sub(r"\(.*\)", each, plain)
                    body = {"templateID": each} if path == "/sandboxes" else {}
                    answer = await ours.call(method, f"{path}?sandboxID={each}", json=body)
                    named = each.replace("%2F", "/")
                    told.append(
                        (answer.status, answer.body.decode().replace(each, "").replace(named, ""))
                    )
                assert told[0] == told[1], route
                assert told[0][0] == (
                    200 if path in ("/sandboxes", "/snapshots") and method == "GET" else 404
                ), route
        assert await ours.ids() == [mine.sandbox_id]
        assert await AsyncSandbox.list_snapshots(**ours.options()).next_items() == []

        # Calls into it, by header and by host, with everything that we hold.
        link = await link_to(ours, mine)
        held = (
            ours.key,
            mine._envd_access_token,
            mine.traffic_access_token,
            link.partition("=")[2],
        )
        forged = [each.replace(env.namespace, other.namespace) for each in held[1:]]
        signed = urlsplit(mine.download_url("server.py")).query
        for port, method, path in (
            (49983, "GET", "/health"),
            (49983, "GET", "/files?path=server.py"),
            (49983, "GET", f"/files?{signed}"),
            (49983, "POST", "/process.Process/List"),
            (49983, "POST", "/filesystem.Filesystem/Stat"),
            (49999, "POST", "/execute"),
            (49999, "GET", "/contexts"),
            (3000, "GET", "/"),
            (3000, "GET", f"/?{link}"),
            (8888, "POST", "/execute"),
        ):
            by_header = {"e2b-sandbox-id": secret.sandbox_id, "e2b-sandbox-port": str(port)}
            for where in (by_header, {"host": secret.get_host(port)}):
                for token in ("", *held, *forged):
                    for name in (
                        "x-access-token",
                        "e2b-traffic-access-token",
                        "x-api-key",
                        "cookie",
                    ):
                        headers = {
                            **where,
                            name: f"sandbox_token={token}" if name == "cookie" else token,
                        }
                        answer = await call(ours.api.api_port, method, path, headers=headers)
                        assert answer.status in (400, 401, 429, 502), (port, path, headers)
        told = set()
        for name, sandbox_id in (("main", secret.sandbox_id), ("main", absent), ("none", absent)):
            guess = {
                "x-access-token": f"{other.namespace}_{name}_0_{'0' * 40}",
                "e2b-sandbox-id": sandbox_id,
            }
            await asyncio.sleep(0.1)  # for the budget of unknown keys
            told.add((await ours.call("GET", "/health", headers=guess))[::2])
        assert [status for status, _ in told] == [401]
        by_router = {
            "x-sandbox-id": before.status.sandbox.name,
            "x-sandbox-namespace": other.namespace,
        }
        assert (await ours.call("POST", "/execute", headers=by_router)).status == 501

        # With rights in our own namespace: copies of their key's digest, and of their claim.
        [key] = await other.list(SandboxKey)
        await env.create(SandboxKey(metadata=ObjectMeta(name="copy"), spec=key.spec))
        marks = ObjectMeta(name=before.name, labels=before.labels, annotations=before.annotations)
        await env.until(
            await env.create(SandboxClaim(metadata=marks, spec=before.spec)), lambda c: c.ready
        )
        assert (await ours.call("POST", f"/sandboxes/{secret.sandbox_id}/connect")).status == 404
        assert await theirs.ids() == [secret.sandbox_id]
        assert await secret.files.exists("server.py")
        assert (await theirs.claim_of(secret)).spec == before.spec


async def test_a_port_is_private_and_has_an_origin_of_its_own(team):
    box = await serving(team)
    assert (await team.visit(box, 3000)).status == 401
    credentials = {
        "x_api_key": team.key,
        "x_access_token": "the server's",
        "authorization": "Bearer own",
    }
    seen = await team.visit(
        box, 3000, e2b_traffic_access_token=box.traffic_access_token, **credentials
    )
    assert (seen.json["x-access-token"], seen.json["authorization"]) == (
        "the server's",
        "Bearer own",
    )
    assert not {"x-api-key", "e2b-traffic-access-token"} & seen.json.keys()
    # That token may be shared with whoever uses the server, so it runs nothing.
    for port, path in (
        (49999, "/execute"),
        (49999, "/contexts/../execute"),
        (49983, "/files?path=x"),
    ):
        ran = await team.visit(
            box, port, path, "POST", e2b_traffic_access_token=box.traffic_access_token
        )
        assert ran.status in (401, 404)
    closed = await team.visit(box, 3001, e2b_traffic_access_token=box.traffic_access_token)
    assert (closed.status, closed.json["message"]) == (502, "The port is not open: 3001")

    variables = {"E2B_API_URL": team.api.url, "E2B_API_KEY": team.key}
    link = urlsplit(
        (await run("sandboxctl", "link", box.sandbox_id, 3000, env=variables)).out.strip()
    )
    assert link.netloc == box.get_host(3000)
    opened = await team.visit(box, 3000, f"//elsewhere/?a=1&{link.query}")
    assert (opened.status, opened.headers["location"]) == (307, "/elsewhere/?a=1")
    cookie = opened.headers["set-cookie"].partition(";")[0]
    page = await team.visit(box, 3000, cookie=f"{cookie}; own=1", e2b_sandbox_port="49983")
    assert (page.json["cookie"], page.headers.getall("set-cookie")) == ("own=1", ["own=1"])
    assert (await team.visit(box, 3001, cookie=cookie)).status == 401
    for foreign in ({"origin": "http://3000-other.localhost"}, {"sec_fetch_site": "same-site"}):
        assert (await team.visit(box, 3000, cookie=cookie, **foreign)).status == 403
    brief = await link_to(team, box, seconds=1)
    expired = await team.env.eventually(
        lambda: team.visit(box, 3000, f"/?{brief}"), lambda a: a.status == 401
    )
    assert expired.json["message"] == "The link has expired."
    assert_one_line(
        await run("sandboxctl", "link", box.sandbox_id, 8888, env=variables), 1, "runtime's own"
    )

    key = await team.add_key("open", allow_public_traffic=True)
    public = await serving(team, key=key, network={"allow_public_traffic": True})
    assert [(await team.visit(public, port)).status for port in (3000, 8080, 49983)] == [
        200,
        400,
        401,
    ]


async def test_a_key_is_stored_hashed_and_can_expire_or_be_revoked(team):
    env = team.env
    secret = (await said(env, "keys", "create", "ci", "--ttl=90d", "--max-lifetime=36h")).strip()
    assert secret[4:44] not in await said(env, "keys", "list", "-o", "json")
    assert_one_line(await ctl(env, "keys", "create", "ci"), 1, "exists already")
    box = await serving(team, key=secret)
    assert re.search(r"ci +1/100 +100/s +36h +in 89d", await said(env, "keys", "list"))
    link = await team.call(
        "POST", f"/sandboxes/{box.sandbox_id}/links", secret, json={"port": 3000}
    )
    await said(env, "keys", "revoke", "ci")
    await env.eventually(lambda: team.call("GET", "/sandboxes", secret), lambda a: a.status == 401)
    await team.add_key("ci")
    for refused in (box.get_info(), box.commands.run("true"), box.files.read("server.py")):
        with pytest.raises(e2b.AuthenticationException):
            await refused
    assert (await team.visit(box, 3000, f"/?{urlsplit(link.json['url']).query}")).status == 401
    assert await (await AsyncSandbox.connect(box.sandbox_id, **team.options())).is_running()

    for wrong in (
        await team.add_key("old", expires_at=in_seconds(-1)),
        "e2b_00",
        team.key[:4] + "0" * 40 + team.key[44:],
    ):
        with pytest.raises(e2b.AuthenticationException):
            await team.create(key=wrong)


async def test_a_keys_limits_hold_across_replicas(team):
    other, key = (
        await team.add_replica(),
        await team.add_key("few", max_sandboxes=3, max_snapshots=0, max_lifetime="1h"),
    )
    attempts = (team.create(key=key, api=api) for api in (team.api, other) * 4)
    results = await asyncio.gather(*attempts, return_exceptions=True)
    boxes = [each for each in results if not isinstance(each, e2b.RateLimitException)]
    assert len(boxes) == len(await team.env.list(SandboxClaim)) <= 3
    while len(boxes) < 3:
        boxes.append(await team.create(key=key))
    for refused in (team.create(key=key, api=other), boxes[0].fork(), boxes[0].create_snapshot()):
        with pytest.raises(e2b.RateLimitException, match=r"The key few may have [03] s"):
            await refused
    await boxes.pop().kill()
    for refused in (team.create(key=key, timeout=3601), boxes[0].set_timeout(3600)):
        with pytest.raises(e2b.SandboxException, match="longest life"):
            await refused
    await boxes[0].pause()
    assert (await team.claim_of(boxes[0])).spec.lifecycle.shutdown_time <= in_seconds(3600)

    slow = await team.add_key("slow", requests_per_second=1)
    answers = await asyncio.gather(*(team.call("GET", "/sandboxes", slow) for _ in range(8)))
    assert 2 <= [each.status for each in answers].count(200) <= 4
    assert {each.status for each in answers} == {200, 429}
