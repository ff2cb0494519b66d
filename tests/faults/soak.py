"""`make soak`: churn under ever new names, and show that the controller does not grow."""

import argparse
import asyncio
import itertools
import math
import random
import signal
import statistics
import sys
import time
from pathlib import Path

import uvloop

from api import Lifecycle, Pod, Sandbox, SandboxClaim
from controller import configure_logging
from envtest import Cluster, Trial, faults
from envtest.control_plane import free_ports
from tests.faults.invariants import INVARIANTS
from tests.faults.suite import OBSERVED, controller_command
from tests.faults.workloads import confined_template, set_mode
from tests.support import claim, http_get, in_seconds, pool, ready, volume

CLAIMS_PER_ROUND = 40
# Recent events and series are kept for a time, so their number follows the rate. Hold that steady.
ROUND_SECONDS = 30
SHARE_OF_WRITES_FAULTED = 0.01
# How far the last quarter's median may lie above the second's. The first quarter warms up.
ALLOWED_GROWTH = {"RSS MiB": 1.03, "tasks": 1.0, "series": 1.1, "open files": 1.2}


async def one_round(env, number, chance):
    extras = {"volume_claim_templates": (volume(),), "service": True} if number % 2 else {}
    tpl = confined_template(**extras)
    tpl = await env.create(tpl.replace(metadata=tpl.metadata.replace(name=f"t{number}")))
    warm = await env.create(pool(f"p{number}", tpl.name, replicas=5))
    for index in range(CLAIMS_PER_ROUND):
        lifecycle = Lifecycle(shutdown_time=in_seconds(3600), shutdown_policy="Delete")
        bound = await ready(env, claim(f"c{number}-{index}", warm.name, lifecycle=lifecycle))
        if index % 4 == 0:
            box = await env.client.get(Sandbox, bound.sandbox_key)
            for mode in ("Suspended", "Running"):
                await set_mode(env, box, mode)
        if index % 2:
            await env.delete(bound)
        else:
            await env.patch(bound, {"spec": {"lifecycle": {"shutdownTime": in_seconds(0)}}})
    fault = chance.choice([faults.cut, faults.expire])
    env.controllers[0].proxy.inject_event(lambda watch: watch.is_for(Sandbox), fault)
    await env.delete(warm)
    await env.delete(tpl)
    for kind in (SandboxClaim, Sandbox, Pod):
        await env.eventually(lambda kind=kind: env.list(kind), lambda left: not left)
    await env.settled()


async def sample(env, metrics_url):
    [process] = env.controllers

    def task_counts():
        return [line for line in process.log.splitlines() if line.startswith("tasks ")]

    earlier = len(task_counts())
    process.daemons.send_signal(process.name, signal.SIGUSR2)
    await env.wait_for(lambda: len(task_counts()) > earlier, "the count of tasks")
    _, text = await http_get(metrics_url)
    series = dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {
        "RSS MiB": float(series["process_resident_memory_bytes"]) / 2**20,
        "tasks": int(task_counts()[-1].split()[1]),
        "series": len(series),
        "open files": len([*Path(f"/proc/{process.pid}/fd").iterdir()]),
    }


async def soak(cluster, seconds):
    """Return a sample from after each round, and the violations."""
    address, chance, samples = f"127.0.0.1:{free_ports(1)[0]}", random.Random(0), []

    def command(launch):
        return [*controller_command(launch), f"--metrics-bind-address={address}"]

    async with Trial(cluster, command, OBSERVED, elect=True) as env:
        env.timeout = 60
        process = await env.start_controller()
        for fault in (faults.lose_reply, faults.refuse(409), faults.refuse(500)):
            process.proxy.inject(
                lambda call: call.is_write and chance.random() < SHARE_OF_WRITES_FAULTED,
                fault,
                math.inf,
            )
        start = time.monotonic()
        end = start + seconds
        for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            await one_round(env, number, chance)
            samples.append(await sample(env, f"http://{address}/metrics"))
            print(
                f"round {number}:", *(f"{n} {v:.1f};" for n, v in samples[-1].items()), flush=True
            )
            await asyncio.sleep(max(0, start + (number + 1) * ROUND_SECONDS - time.monotonic()))
        history = env.history_so_far()
        return samples, [violation for holds in INVARIANTS for violation in holds(history)]


async def main(minutes):
    configure_logging(50)
    async with Cluster(controller_manager=True) as cluster:
        samples, problems = await soak(cluster, minutes * 60)
    if (quarter := len(samples) // 4) == 0:
        sys.exit("That was too short: it takes four rounds to compare quarters.")
    print(f"{len(samples) * CLAIMS_PER_ROUND} claims in {len(samples)} rounds")
    for name, allowed in ALLOWED_GROWTH.items():
        early, late = (
            statistics.median(each[name] for each in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        print(f"{name}: {early:.1f} in the second quarter, {late:.1f} in the last")
        if late > early * allowed:
            problems.append(f"{name} grew")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main(parser.parse_args().minutes))
