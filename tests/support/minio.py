"""A second S3 server, MinIO. It has a token service, so it can check session tokens."""

import contextlib
import secrets
from xml.etree import ElementTree

from envtest import commands
from envtest.control_plane import free_ports
from envtest.programs.conda import conda_prefix
from envtest.storage import BUCKET, Keys
from tests.support import http_get


@contextlib.asynccontextmanager
async def minio(cluster):
    program = await conda_prefix("MinIO", ("minio-server==2025.01.20.14.49.07",)) / "bin/minio"
    daemons, [port] = cluster.new_daemons(f"minio-{secrets.token_hex(4)}"), free_ports(1)
    keys = Keys(f"http://127.0.0.1:{port}")
    (daemons.logs / "data" / BUCKET).mkdir(parents=True)
    env = {
        "HOME": str(daemons.logs),
        "MINIO_ROOT_USER": keys.settings["accessKeyId"],
        "MINIO_ROOT_PASSWORD": keys.settings["secretAccessKey"],
        **dict.fromkeys(("MINIO_BROWSER", "MINIO_UPDATE"), "off"),
        "MINIO_CI_CD": "on",  # or it refuses a folder on the system's own disk
    }

    async def is_ready():
        return (await http_get(f"{keys.endpoint}/minio/health/cluster"))[0] == 200

    try:
        daemons.start("minio", [program, "server", f"--address=127.0.0.1:{port}", "data"], env=env)
        await daemons.wait_for("MinIO", is_ready)
        yield keys
    finally:
        daemons.stop_all()


async def session_of(keys):
    """Temporary credentials, under the names that AWS gives them."""
    login = f"{keys.settings['accessKeyId']}:{keys.settings['secretAccessKey']}"
    response = await commands.run(
        *("curl", "--silent", "--fail-with-body", "--noproxy", "*", "--user", login),
        *("--aws-sigv4", "aws:amz:us-east-1:sts", "--data", "Action=AssumeRole&Version=2011-06-15"),
        keys.endpoint,
    )
    issued = ElementTree.fromstring(response).find(".//{*}Credentials")
    return {field.tag.rpartition("}")[2]: field.text for field in issued}
