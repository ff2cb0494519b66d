"""etcd, kubectl and the Kubernetes servers, for this machine's system and processor.

conda-forge has them all, but only for Linux on x86-64. Elsewhere they come from controller-tools'
envtest archives, which have only etcd, kube-apiserver and kubectl.
"""

import functools
import hashlib
import os
import platform
import ssl
import sys
import tarfile
from pathlib import Path, PurePosixPath

import aiohttp
import certifi

from api.errors import SetupError
from api.proxies import proxy_to
from envtest.programs.cache import cached, progress_bar
from envtest.programs.conda import conda_prefix

# The patch releases that conda-forge has.
RELEASES = {
    "1.30": "1.30.3",
    "1.31": "1.31.4",
    "1.32": "1.32.3",
    "1.33": "1.33.4",
    "1.34": "1.34.3",
}
DEFAULT_VERSION = "1.34"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

_ARCHIVES = "https://github.com/kubernetes-sigs/controller-tools/releases/download"
_ARCHIVED_RELEASE = "1.34.1"
_ARCHIVED_PROGRAMS = ("etcd", "kube-apiserver", "kubectl")
# From that project's envtest-releases.yaml.
_SHA512 = {
    "darwin-amd64": (
        "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651"
        "b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0"
    ),
    "darwin-arm64": (
        "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffc"
        "af759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809"
    ),
    "linux-arm64": (
        "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63"
        "d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903"
    ),
}
_REMEDY = "Point KUBEBUILDER_ASSETS at a folder that has it."


class NotBuilt(SetupError):
    """We know of no build of a program for this machine."""

    def __init__(self, program: str) -> None:
        super().__init__(f"we have no {program} for {machine()}", _REMEDY)


def machine() -> str:
    return f"{sys.platform}-{ARCHITECTURES.get(platform.machine(), platform.machine())}"


async def kubernetes_program(name: str, version: str = DEFAULT_VERSION) -> Path:
    """The path of etcd, kubectl or a Kubernetes server. One in $KUBEBUILDER_ASSETS wins."""
    if version not in RELEASES:
        raise ValueError(f"the version must be one of {', '.join(RELEASES)}, not {version!r}")
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        if not (Path(assets) / "kube-apiserver").is_file():
            raise SetupError(
                f"KUBEBUILDER_ASSETS is {assets}, which holds no kube-apiserver",
                "Correct it, or unset it to have the programs fetched.",
            )
        if (Path(assets) / name).is_file():
            return Path(assets).resolve() / name
    if machine() == "linux-amd64":
        release = RELEASES[version]
        # kubernetes-server brings kubelet and kube-proxy too.
        specs = (f"kubernetes-server=={release}", f"kubernetes-client=={release}", "etcd==3.4.16")
        return await conda_prefix(f"Kubernetes {release}", specs) / "bin" / name
    if machine() not in _SHA512 or name not in _ARCHIVED_PROGRAMS or version != DEFAULT_VERSION:
        raise NotBuilt(f"{name} {version}")
    stem = f"envtest-v{_ARCHIVED_RELEASE}-{machine()}"
    return await cached(stem, functools.partial(_unpack, stem)) / name


async def _unpack(stem: str, folder: Path) -> None:
    url, archive = f"{_ARCHIVES}/envtest-v{_ARCHIVED_RELEASE}/{stem}.tar.gz", folder / "archive"
    try:
        digest = await _download(url, archive)
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = f"cannot fetch {url}: {getattr(error, 'message', error) or 'no response'}"
        raise SetupError(cause, f"Check the network. {_REMEDY}") from None
    if digest != _SHA512[machine()]:
        raise SetupError(f"{url} does not have the expected hash", _REMEDY)
    with tarfile.open(archive) as programs:
        for member in programs:
            if (name := PurePosixPath(member.name).name) in _ARCHIVED_PROGRAMS:
                member.name = name
                programs.extract(member, folder, filter="data")
    archive.unlink()


async def _download(url: str, path: Path) -> str:
    digest, timeout = hashlib.sha512(), aiohttp.ClientTimeout(connect=30, sock_read=60)
    trusted = ssl.create_default_context()
    trusted.load_verify_locations(certifi.where())  # python.org's build for macOS trusts nobody
    async with (
        aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
        session.get(url, proxy=proxy_to(url) or None, ssl=trusted) as response,
    ):
        with progress_bar() as bar, path.open("wb") as file:
            title = f"Fetching Kubernetes {_ARCHIVED_RELEASE}"
            task = bar.add_task(title, total=response.content_length)
            async for chunk in response.content.iter_any():
                digest.update(chunk)
                bar.advance(task, file.write(chunk))
    return digest.hexdigest()
