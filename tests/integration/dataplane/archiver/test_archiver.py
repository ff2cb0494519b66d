"""`sandbox-archiver`, with the real restic and a real S3 server."""

import asyncio
import json
import os
import shutil
import socket
import stat
from pathlib import Path

import pytest

from api import Sandbox, SandboxClaim, SandboxPolicy, SandboxTemplate
from api.sandboxes import names
from api.sandboxes.hibernation import record_of
from dataplane.archiver.archives import FORMAT
from envtest import commands
from envtest.control_plane import free_ports
from envtest.node.forwarder import forward
from envtest.pki import Authority
from envtest.programs.conda import restic_program
from envtest.storage import BUCKET, LoopbackStorage
from sandboxctl.archives.restore import read_objects
from tests.support import sandbox, serving_tls
from tests.support.archiver import objects_of, run_archiver
from tests.support.hibernation import fill, survey

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = "sample-00000000/1"


@pytest.fixture(scope="module")
def keys(cluster):
    storage = LoopbackStorage(cluster.new_daemons("storage"))
    with asyncio.Runner() as runner:
        try:
            runner.run(storage.start())
            yield storage.keys
        finally:
            storage.kill()


class Tenant:
    def __init__(self, keys, root):
        self.settings, self.root, self.name = dict(keys.settings), root, root.name
        self.volume = root / "volumes/data"
        self.volume.mkdir(parents=True)
        self.objects = objects_of(keys, self.name)
        self.process = {}
        """The `prefix` of the archiver's command, and variables for it."""

    async def run(self, *arguments, **changes):
        _, _, outcome = await run_archiver(
            self.root, self.name, self.settings | changes, *arguments, **self.process
        )
        return outcome

    def paths(self):
        return [entry["path"] for page in self.objects.list() for entry in page]

    def given_sample(self, version=FORMAT, archive=SAMPLE):
        folder = SAMPLES / f"v{version}/archive"
        for path in filter(Path.is_file, folder.rglob("*")):
            self.objects.put(f"{archive}/{path.relative_to(folder)}", path.read_bytes())
        self.settings["password"] = "sample password"
        return json.loads((folder / "archive.json").read_text())["snapshot"]


@pytest.fixture
def tenant(keys, tmp_path):
    return Tenant(keys, tmp_path)


async def test_a_check_tries_the_keys_and_leaves_nothing(tenant):
    assert await tenant.run("check", "box") == {}
    assert (await tenant.run("check", "box", secretAccessKey="wrong"))["reason"] == "StorageRefused"
    assert tenant.paths() == []


async def test_a_save_fails_if_files_change_under_it(tenant):
    (tenant.volume / "log").write_text("early")

    async def write_after_the_copy(step, process):
        if step == "verify":
            (tenant.volume / "log").write_text("later")

    given = (tenant.root, tenant.name, tenant.settings, "save", "box/1", "0")
    _, _, outcome = await run_archiver(*given, at_step=write_after_the_copy)
    assert outcome.get("reason") == "VolumeInUse"


async def test_files_come_back_as_they_were_and_storage_sees_none_of_them(tenant, keys):
    fill(tenant.volume)
    (tenant.volume / "diary").write_text("a telltale phrase" * 100)
    saved = await tenant.run("save", "box-1/1", "0")

    stored = b"".join(bytes(tenant.objects.get(path).bytes()) for path in tenant.paths())
    assert len(stored) > 300_000
    assert b"telltale" not in stored
    assert b"diary" not in stored

    elsewhere = Tenant(keys, tenant.root / "elsewhere")
    (elsewhere.volume / "left by an earlier attempt").touch()
    await elsewhere.run("restore", "box-1/1", saved["snapshot"], tenant=tenant.name)
    assert survey(elsewhere.volume) == survey(tenant.volume)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
async def test_a_stored_sample_of_each_format_opens(tenant, version):
    snapshot, sample = tenant.given_sample(version), SAMPLES / f"v{version}"
    described = await tenant.run("describe", SAMPLE)
    await tenant.run("restore", SAMPLE, snapshot)

    expected = json.loads((sample / "files.json").read_text())
    if os.geteuid():
        expected = {p: [f[0], os.geteuid(), os.getegid(), *f[3:]] for p, f in expected.items()}
    assert survey(tenant.volume) == expected
    kinds = [type(obj) for obj in read_objects(described["content"]["objects"])]
    assert kinds == [SandboxPolicy, SandboxTemplate, SandboxClaim, Sandbox]
    annotations = {names.HIBERNATION: (sample / "record.json").read_text()}
    assert record_of(sandbox(meta={"annotations": annotations})).archive.snapshot == snapshot


async def test_restic_alone_gets_the_files_back(tenant, keys):
    snapshot, given = tenant.given_sample(), tenant.settings
    await tenant.run("restore", SAMPLE, snapshot)
    repository = f"s3:{given['url']}/{tenant.name}/{SAMPLE}/restic"
    secrets = {
        "AWS_ACCESS_KEY_ID": given["accessKeyId"],
        "AWS_SECRET_ACCESS_KEY": given["secretAccessKey"],
        "RESTIC_PASSWORD": given["password"],
        "HOME": str(tenant.root),
    }
    restore = ("-r", repository, "restore", snapshot, "--target", tenant.root / "plain")
    await commands.run(await restic_program(), *restore, env=secrets)
    assert survey(tenant.root / "plain/volumes/data") == survey(tenant.volume) != {}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make one")
async def test_a_device_node_comes_back(tenant):
    whiteout = tenant.volume / "whiteout"  # as a nested container's overlay leaves them
    os.mknod(whiteout, stat.S_IFCHR, os.makedev(0, 0))
    before, saved = survey(tenant.volume), await tenant.run("save", "box-1/1", "0")
    whiteout.unlink()
    await tenant.run("restore", "box-1/1", saved["snapshot"])
    assert survey(tenant.volume) == before


def as_user(user, *groups):
    """It may still read everything, or it could not start this Python."""
    reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    others = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return {"prefix": (shutil.which("setpriv"), f"--reuid={user}", "--regid=0", others, *reading)}


ROOT_THAT_CANNOT_CHOWN = {"prefix": (shutil.which("setpriv"), "--bounding-set=-chown")}


async def saved_by_root(tenant, *owners):
    """Returns the snapshot and the files, and empties the volume."""
    for number, owner in enumerate(owners):
        (folder := tenant.volume / f"folder-{number}").mkdir(mode=0o700)
        (folder / "file").write_text("text")
        for path in (folder, folder / "file"):
            os.chown(path, *owner)
    (tenant.volume / "lost+found").mkdir()
    for folder in (tenant.root, tenant.volume):
        folder.chmod(0o777)
    before, saved = survey(tenant.volume), await tenant.run("save", "box/1", "0")
    for number in range(len(owners)):
        shutil.rmtree(tenant.volume / f"folder-{number}")
    (tenant.root / "objects.json").unlink()
    return saved["snapshot"], before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize("limited", [as_user(1000), ROOT_THAT_CANNOT_CHOWN], ids=["user", "root"])
async def test_two_owners_are_neither_saved_nor_restored_by_who_cannot_keep_them(tenant, limited):
    snapshot, before = await saved_by_root(tenant, (1000, 1000), (1234, 1234))
    tenant.process = limited
    refused = await tenant.run("--adopt-files", "restore", "box/1", snapshot)
    assert (refused["reason"], "user" in refused) == ("OwnersNotRestorable", False)
    assert "is user 1234's" in refused["message"]
    assert [path.name for path in tenant.volume.iterdir()] == ["lost+found"]

    tenant.process = {}
    await tenant.run("restore", "box/1", snapshot)
    assert survey(tenant.volume) == before
    tenant.process = limited
    refused = await tenant.run("save", "box/2", "1")
    assert (refused["reason"], refused["untouched"], "user" in refused) == (
        "FilesUnreadable",
        True,
        False,
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize("limited", [as_user(65532), ROOT_THAT_CANNOT_CHOWN], ids=["user", "root"])
async def test_it_names_the_one_owner_who_could_do_what_it_cannot(tenant, limited):
    snapshot, before = await saved_by_root(tenant, (1000, 1000), (1000, 50))
    for job in (("restore", "box/1", snapshot), ("save", "box/2", "1")):
        tenant.process = limited
        refused = await tenant.run(*job)
        assert (refused["user"], refused["groups"], refused["untouched"]) == (
            1000,
            [50, 1000],
            True,
        )
        tenant.process = as_user(refused["user"], *refused["groups"])
        assert "reason" not in await tenant.run(*job)
        assert survey(tenant.volume) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
async def test_an_empty_volume_comes_back_where_root_cannot_set_owners(tenant):
    os.chown(tenant.volume, 1000, 1000)
    snapshot, _ = await saved_by_root(tenant)
    for job in (("restore", "box/1", snapshot), ("save", "box/2", "1")):
        tenant.process = ROOT_THAT_CANNOT_CHOWN
        assert (await tenant.run(*job))["user"] == 1000
        tenant.process = as_user(1000)
        assert "reason" not in await tenant.run(*job)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
async def test_where_the_platform_chooses_the_user_one_owners_files_become_that_users(tenant):
    snapshot, _ = await saved_by_root(tenant, (1000, 1000))
    tenant.process = as_user(1000680000)
    assert "reason" not in await tenant.run("--adopt-files", "restore", "box/1", snapshot)
    assert (tenant.volume / "folder-0/file").stat().st_uid == 1000680000


async def test_over_tls_it_trusts_only_the_authority_that_it_is_given(tenant, keys):
    authority = Authority(tenant.root / "pki", Authority(tenant.root / "root"))
    tls = serving_tls(authority, "127.0.0.1")
    listener, port = socket.create_server(("127.0.0.1", 0)), int(keys.endpoint.rpartition(":")[2])
    tenant.settings["url"] = f"https://127.0.0.1:{listener.getsockname()[1]}/{BUCKET}"
    fill(tenant.volume)
    before = survey(tenant.volume)

    forwarding = asyncio.create_task(forward(listener, port, tls))
    try:
        refused = await tenant.run("save", "box-1/1", "0")
        tenant.settings["ca.crt"] = authority.certificate("ca").read_text()
        saved = await tenant.run("save", "box-1/1", "0")
        (tenant.volume / "twin").unlink()
        await tenant.run("restore", "box-1/1", saved["snapshot"])
    finally:
        forwarding.cancel()
    assert "InvalidCertificate" in refused["message"]
    assert survey(tenant.volume) == before


async def test_another_tenant_cannot_open_it(tenant, keys):
    snapshot, stranger = tenant.given_sample(), Tenant(keys, tenant.root / "stranger")
    same_secret = {"password": tenant.settings["password"]}

    refusals = [
        await stranger.run("restore", SAMPLE, snapshot, **same_secret),
        await stranger.run("restore", SAMPLE, snapshot, tenant=tenant.name),
    ]
    assert [each["reason"] for each in refusals] == ["ArchiveMissing", "WrongPassword"]
    assert await stranger.run("list", **same_secret) == {"archives": []}
    assert survey(stranger.volume) == {}


@pytest.mark.parametrize("harm", ["flip", "remove", "seal", "format"])
async def test_damage_is_named(tenant, harm):
    snapshot, objects = tenant.given_sample(), tenant.objects
    pack = max((p for p in tenant.paths() if "/data/" in p), key=lambda p: objects.head(p)["size"])
    if harm == "flip":
        content = bytes(objects.get(pack).bytes())
        objects.put(pack, bytes(byte ^ 1 for byte in content[:900]) + content[900:])
    elif harm == "remove":
        objects.delete(pack)
    else:
        objects.put(f"{SAMPLE}/archive.json", b'{"format": 99}' if harm == "format" else b"{")
    before = tenant.paths()

    outcome = await tenant.run("restore", SAMPLE, snapshot)
    assert outcome["reason"] == ("UnknownFormat" if harm == "format" else "ArchiveDamaged")
    assert tenant.paths() == before


async def test_a_copy_that_storage_spoils_is_not_sealed(tenant):
    fill(tenant.volume)

    async def spoil(step, process):
        if step == "verify":
            pack = next(path for path in tenant.paths() if "/data/" in path)
            tenant.objects.put(pack, bytes(tenant.objects.head(pack)["size"]))

    arguments = (tenant.root, tenant.name, tenant.settings, "save", "box-1/1", "0")
    _, _, outcome = await run_archiver(*arguments, at_step=spoil)
    assert (outcome["reason"], outcome["untouched"]) == ("ArchiveDamaged", False)
    assert "box-1/1/archive.json" not in tenant.paths()


async def test_removal_takes_only_the_numbers_that_it_is_given(tenant):
    for archive in ("box/1", "box/2", "box/3", "box/20", "box-b/2"):
        tenant.given_sample(archive=archive)
    assert await tenant.run("remove", "box", "1", "3") == {"removed": 2}
    listed = (await tenant.run("list"))["archives"]
    assert {entry["id"] for entry in listed} == {"box/1", "box/20", "box-b/2"}
    assert not [path for path in tenant.paths() if path.startswith(("box/2/", "box/3/"))]


async def test_storage_that_is_down_or_refuses_is_named_at_once(tenant, keys):
    wrong = {
        "Connection refused": {"url": f"http://127.0.0.1:{free_ports(1)[0]}/{BUCKET}"},
        "NoSuchBucket": {"url": f"{keys.endpoint}/other"},
        "SignatureDoesNotMatch": {"secretAccessKey": "wrong"},
    }
    for cause, changes in wrong.items():
        async with asyncio.timeout(15):
            outcome = await tenant.run("save", "box-1/1", "0", **changes)
        assert cause in outcome["message"]
        assert outcome["untouched"]
