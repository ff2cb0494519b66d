"""Background jobs, over the REST API."""

import asyncio

import pytest

from tests.support import is_alive
from tests.support.sandboxd import call, execute, pids_in, running_sandboxd, until


async def start(daemon, command, **more):
    started = await call(daemon.rest, "POST", "/v1/jobs", json={"command": command, **more})
    return f"/v1/jobs/{started.json['id']}"


async def ended(daemon, job):
    """Its log and its exit code."""
    log = await call(daemon.rest, "GET", f"{job}/log?follow=true")
    return log.body, (await call(daemon.rest, "GET", job)).json["exit_code"]


async def test_a_job_takes_input_and_keeps_its_log_and_exit_code(daemon):
    job = await start(daemon, 'echo "$HELLO"; cat >&2; exit 7', env={"HELLO": "hi"})
    assert (await call(daemon.rest, "GET", job)).json["exit_code"] is None
    while not (await call(daemon.rest, "GET", f"{job}/log")).body:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert (await call(daemon.rest, "POST", f"{job}/stdin?close=true", data=b"typed")).status == 204
    assert await ended(daemon, job) == (b"hi\ntyped", 7)
    assert (await call(daemon.rest, "GET", f"{job}/log?offset=4")).body == b"yped"
    assert (await call(daemon.rest, "POST", f"{job}/signal", json={"signal": "TERM"})).status == 412


async def test_what_a_command_leaves_running_becomes_a_job(daemon):
    command = "(until [ -e go ]; do sleep 0.01; done; echo later; exit 4) & echo now"
    assert (await execute(daemon, command))["stdout"] == "now\n"
    listed = (await call(daemon.rest, "GET", "/v1/jobs")).json["jobs"]
    [job] = [each for each in listed if each["command"] == command]
    assert job["exit_code"] is None
    (daemon.root / "go").touch()
    assert await ended(daemon, f"/v1/jobs/{job['id']}") == (b"later\n", 4)


async def test_a_process_group_of_its_own_is_still_a_job(daemon):
    command = "timeout 600 sh -c 'echo $$ > own; exec sleep 600' & until [ -s own ]; do :; done"
    await execute(daemon, command)
    listed = (await call(daemon.rest, "GET", "/v1/jobs")).json["jobs"]
    [job] = [f"/v1/jobs/{each['id']}" for each in listed if each["command"] == command]
    await call(daemon.rest, "POST", f"{job}/signal", json={"signal": "TERM"})
    assert (await ended(daemon, job))[1] == -15


@pytest.mark.parametrize(("name", "number"), [("sigkill", 9), ("TERM", 15)])
async def test_kill_ends_all_of_a_job(daemon, name, number):
    job = await start(daemon, f"timeout 600 sh -c 'echo $$ > {name}; exec sleep 600' & wait")
    [pid] = await pids_in(daemon.root / name)
    assert (await call(daemon.rest, "POST", f"{job}/signal", json={"signal": name})).status == 204
    assert await ended(daemon, job) == (b"", -number)
    await until(lambda: not is_alive(pid))


async def test_logs_and_ended_jobs_are_bounded(tmp_path):
    with running_sandboxd(tmp_path) as daemon:
        noisy = [await start(daemon, "head -c 3000000 /dev/zero; echo end") for _ in range(20)]
        for job in noisy:
            await ended(daemon, job)
        logs = [await call(daemon.rest, "GET", f"{job}/log") for job in noisy]
        assert sum(len(log.body) for log in logs) <= 16 * 2**20
        for log in logs:
            assert (log.body[-4:], 2**19 < len(log.body) <= 2**20) == (b"end\n", True)
            assert int(log.headers["X-Log-Offset"]) + len(log.body) == 3_000_004
        for _ in range(100):
            await ended(daemon, await start(daemon, ["true"]))
        assert len((await call(daemon.rest, "GET", "/v1/jobs")).json["jobs"]) == 100
        assert "only the last 100" in (await call(daemon.rest, "GET", noisy[0])).json["message"]


async def test_bad_requests_name_their_cause(daemon):
    job = await start(daemon, ["true"])
    for method, path, body, status, cause in [
        ("POST", "/v1/jobs", {"comand": "true"}, 400, "comand"),
        ("POST", "/v1/jobs", {"command": []}, 400, "empty"),
        ("POST", "/v1/jobs", {"command": ["no-such-program"]}, 404, "no-such-program"),
        ("POST", f"{job}/signal", {"signal": "GO"}, 400, "name of a signal"),
        ("GET", f"{job}/log?offset=-1", None, 400, "offset"),
        ("GET", "/v1/jobs/0", None, 404, "no job 0"),
    ]:
        answer = await call(daemon.rest, method, path, json=body)
        assert (answer.status, cause in answer.json["message"]) == (status, True), answer
