"""The end of the tutorial: an operator as an image, under the manifests that it prints."""

import sys

import pytest
from cronjob.kinds import CronJob

from api.kinds.batch_v1 import Job
from api.kinds.core_v1 import Pod
from envtest import CommandFailed
from tests.support import BIN, ROOT, run

PROJECT = ROOT / "examples/cronjob"
IMAGE = "localhost/cronjob:dev"
DEPLOYMENT = ("-n", "cronjob-system", "deployment/cronjob")


@pytest.mark.slow
async def test_the_cron_job_operator_runs_a_job_and_refuses_a_bad_one(real_env, tmp_path):
    env, kubectl, archive = real_env, real_env.cluster.kubectl, tmp_path / "image.tar"
    packed = await run(
        BIN / "sandboxctl", "pack", "cronjob", f"--image={IMAGE}", "-o", archive, cwd=PROJECT
    )
    assert packed.code == 0, packed
    await env.cluster.load_image(archive)
    manifests = (
        await run(sys.executable, "-m", "cronjob", "manifests", "--image", IMAGE, cwd=PROJECT)
    ).out
    await kubectl("apply", "--server-side", "-f", "-", stdin=manifests)
    try:
        await kubectl("rollout", "status", *DEPLOYMENT, "--timeout=120s")
        sample = (PROJECT / "sample.yaml").read_text()
        bad = sample.replace("* * * * *", "61 * * * *")
        with pytest.raises(CommandFailed, match="Bad minute"):
            await kubectl("apply", "-n", env.namespace, "-f", "-", stdin=bad)
        # Applying again must not take the certificate authority out of the webhook.
        await kubectl("apply", "--server-side", "-f", "-", stdin=manifests)
        await env.apply(sample + '  startAt: "2020-01-01T00:00:00Z"\n')
        cron = await env.until_exists(CronJob, "hello")
        job, *_ = await env.eventually(lambda: env.owned_by(cron, Job))
        await env.until(job, lambda found: found.status.holds("Complete"))
        [pod] = await env.owned_by(job, Pod)
        assert await env.client.logs(pod, tail_lines=1) == "Hello\n"
        log = await kubectl("logs", "-n", "cronjob-system", "-l", "app=cronjob", "--tail=-1")
        assert '"level": "error"' not in log
    finally:
        await kubectl("delete", "-f", "-", stdin=manifests)
