"""Services: background jobs that come back with each new container."""

import json
import shlex
import sys

import pytest

from envtest.control_plane import free_ports
from tests.support import run
from tests.support.sandboxd import call, raw, running_sandboxd, until


def server(name, port, delay=0):
    listen = shlex.join([sys.executable, "-m", "http.server", "-b", "127.0.0.1", str(port)])
    return {"command": f"sleep {delay}; echo {name} >> order; exec {listen}", "port": port}


async def states(daemon):
    listed = (await call(daemon.rest, "GET", "/v1/services")).json["services"]
    return {each["name"]: each["state"] for each in listed}


async def connect_status(daemon, port):
    async with raw(
        daemon.http, f"CONNECT localhost:{port} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
    ) as ends:
        return int((await ends[0].readline()).split()[1])


async def test_services_start_again_in_order_and_their_ports_say_that_they_are_coming(tmp_path):
    db, web, other = free_ports(3)
    in_spec = {"SANDBOX_SERVICES": json.dumps([{"name": "db", **server("db", db, 0.5)}])}
    order = tmp_path / "order"
    with running_sandboxd(tmp_path, env=in_spec) as daemon:
        for name, body in (
            ("broken", {"command": "exit 3", "port": other}),
            ("web", server("web", web)),
        ):
            assert (await call(daemon.rest, "PUT", f"/v1/services/{name}", json=body)).status == 204
        assert (
            await call(daemon.rest, "PUT", "/v1/services/db", json=server("db", db))
        ).status == 409
        await until(lambda: order.exists() and len(order.read_text().split()) == 2)
        for taken in (db, daemon.http):
            second = await call(daemon.rest, "PUT", "/v1/services/dup", json=server("dup", taken))
            assert (second.status, second.json["message"]) == (409, f"port {taken} is in use")
    order.unlink()

    with running_sandboxd(tmp_path, env=in_spec) as daemon:
        assert await states(daemon) == {"db": "Starting", "broken": "Waiting", "web": "Waiting"}
        while (status := await connect_status(daemon, web)) == 503:
            pass
        assert (status, order.read_text()) == (200, "db\nweb\n")
        assert await connect_status(daemon, other) == 404

        assert (await call(daemon.rest, "DELETE", "/v1/services/web")).status == 204
        assert await connect_status(daemon, web) == 404
        assert await states(daemon) == {"db": "Running", "broken": "Ended"}


async def test_a_damaged_list_of_services_is_named_and_never_overwritten(tmp_path):
    (tmp_path / ".sandbox").mkdir()
    saved = tmp_path / ".sandbox/services.json"
    with running_sandboxd(tmp_path) as daemon:
        saved.write_text('\ufeff[{"name": "a", "command": "true"}]\r\n')
        assert await states(daemon) == {"a": "NotStarted"}
        bad_name = await call(daemon.rest, "PUT", "/v1/services/No_Good", json={"command": "true"})
        assert (bad_name.status, "'No_Good'" in bad_name.json["message"]) == (400, True)
        saved.write_text('[{"name": "a", ')
        refused = await call(daemon.rest, "PUT", "/v1/services/b", json={"command": "true"})
        assert (refused.status, ".sandbox/services.json" in refused.json["message"]) == (412, True)
    assert saved.read_text() == '[{"name": "a", '


@pytest.mark.parametrize(
    ("given", "cause"),
    [('[{"name": "a", "comand": "x"}]', "unknown field `comand`"), ("- name: a", "malformed")],
)
async def test_bad_services_in_the_spec_stop_it_with_the_cause(tmp_path, given, cause):
    ran = await run("sandboxd", f"--root-dir={tmp_path}", f"--services={given}")
    assert (ran.code, cause in ran.err) == (2, True)
