"""What can be done with a tenant's archives. docs/hibernation.md describes the format.

Each step is logged as it begins.
"""

import functools
import json
import os
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

from dataplane.archiver import Failure, volumes
from dataplane.archiver.owners import owners_on_disk, require_restorable
from dataplane.archiver.restic import Repository
from dataplane.archiver.storage import Bucket, Storage, as_restic_reaches_it, wait_for_network

FORMAT = 1

_SEAL = "archive.json"
_TRIAL = "write-test"
_VOLUMES, _OBJECTS = "volumes", "objects.json"
_WRITABLE_VOLUMES = "writable"  # a save reads them through a read-only mount
_SEAL_FIELDS = {"created": str, "size": int, "snapshot": str, "objects": str}

Seal: TypeAlias = dict[str, Any]


class Archives:
    """An archive counts only once its seal is written, which follows a full read of its data."""

    def __init__(self, storage: Storage, root: Path, *, adopt_files: bool = False) -> None:
        """`root` holds the volumes, and `given/objects.json`."""
        self._storage, self._root, self._adopt_files = storage, root, adopt_files
        if storage.proxy:  # where both S3 libraries look for it
            os.environ["HTTPS_PROXY"] = storage.proxy
        self._bucket = Bucket(storage)
        wait_for_network(storage.endpoint)
        self.has_written = False

    def check(self, family: str) -> None:
        """Fail now if the keys do not allow all that a save and its removal need."""
        _step("check")
        self._bucket.folders(family)
        self._bucket.write(path := f"{family}/{_TRIAL}", b"")
        try:
            self._bucket.read(path)
        finally:
            self._bucket.remove(path)
        self._repository(f"{family}/{_TRIAL}").require_reachable()

    def save(self, archive: str, swept: int) -> Seal:
        family, _, number = archive.partition("/")
        on_disk = functools.partial(owners_on_disk, self._root / _VOLUMES)
        writable = self._root / _WRITABLE_VOLUMES
        require_restorable(writable, on_disk, "FilesUnreadable", adopt=self._adopt_files)
        self.sweep(family, swept, int(number) - 1)
        repository, self.has_written = self._repository(archive), True
        _step("create")
        repository.create()
        _step("copy")
        (self._root / _VOLUMES).mkdir(exist_ok=True)
        before = volumes.fingerprint(self._root / _VOLUMES)
        snapshot, size = repository.back_up(self._staged_objects(), _VOLUMES)
        created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        seal = {"format": FORMAT, "created": created, "size": size, "snapshot": snapshot}
        sealed = self._seal(archive, {**seal, "objects": snapshot})
        if volumes.fingerprint(self._root / _VOLUMES) != before:
            raise Failure("VolumeInUse", "its files changed while they were being copied")
        return sealed

    def amend(self, archive: str) -> Seal:
        """Store the objects as they are now."""
        seal = self._open(archive)
        _step("copy")
        snapshot, _ = self._repository(archive).back_up(self._staged_objects())
        return self._seal(archive, {**seal, "objects": snapshot})

    def restore(self, archive: str, snapshot: str) -> Seal:
        seal, repository = self._open(archive), self._repository(archive)
        stored = functools.partial(repository.owners_in, snapshot, _VOLUMES)
        target = self._root / _VOLUMES
        require_restorable(target, stored, "OwnersNotRestorable", adopt=self._adopt_files)
        _step("restore")
        repository.restore(snapshot, _VOLUMES)
        _step("flush")
        volumes.flush(self._root / _VOLUMES)
        return seal

    def describe(self, archive: str) -> Seal:
        seal = self._open(archive)
        stored = self._repository(archive).read(seal["objects"], _OBJECTS)
        return {**seal, "content": json.loads(stored)}

    def catalogue(self) -> Iterator[Seal]:
        for family in self._bucket.folders(""):
            for number in self._bucket.folders(family):
                archive = f"{family}/{number}"
                if (content := self._bucket.read(f"{archive}/{_SEAL}")) is not None:
                    try:
                        yield {**_read_seal(archive, content), "id": archive}
                    except Failure as failure:
                        yield {"id": archive, "fault": failure.reason}

    def sweep(self, family: str, after: int, through: int) -> int:
        """By number, so that an archiver that outlives its job cannot remove a later archive."""
        _step("sweep")
        stored = self._bucket.folders(family)
        doomed = [each for each in stored if each.isdecimal() and after < int(each) <= through]
        removed = 0
        for number in doomed:
            _step("remove")
            self._bucket.remove(f"{family}/{number}/{_SEAL}")
            removed += self._bucket.remove_folder(f"{family}/{number}")
        return removed

    def _seal(self, archive: str, seal: Seal) -> Seal:
        _step("verify")
        self._repository(archive).verify()
        _step("seal")
        self._bucket.write(f"{archive}/{_SEAL}", json.dumps(seal).encode())
        if self._open(archive) != seal:
            raise Failure("ArchiveDamaged", "storage did not keep what it was given")
        return seal

    def _open(self, archive: str) -> Seal:
        _step("open")
        if (content := self._bucket.read(f"{archive}/{_SEAL}")) is None:
            self._bucket.folders(archive)  # a missing bucket is another matter
            place = f"bucket {self._storage.bucket}, under {self._storage.prefix}"
            raise Failure("ArchiveMissing", f"there is no archive {archive} in {place}")
        return _read_seal(archive, content)

    def _repository(self, archive: str) -> Repository:
        check_storage = functools.partial(self._bucket.folders, archive)
        return Repository(self._for_restic, f"{archive}/restic", self._root, check_storage)

    @functools.cached_property
    def _for_restic(self) -> Storage:
        return as_restic_reaches_it(self._storage)

    def _staged_objects(self) -> str:
        """The kubelet gives a link, which restic would store as a link."""
        shutil.copyfile(self._root / "given" / _OBJECTS, self._root / _OBJECTS)
        return _OBJECTS


def _read_seal(archive: str, content: bytes) -> Seal:
    try:
        seal: Seal = json.loads(content)
        if (version := seal["format"]) != FORMAT:
            message = f"archive {archive} has format {version!r:.20}, and this release reads 1"
            raise Failure("UnknownFormat", message)
        if all(isinstance(seal[name], kind) for name, kind in _SEAL_FIELDS.items()):
            bytes.fromhex(seal["snapshot"] + seal["objects"])
            return seal
    except (ValueError, KeyError, TypeError):
        pass
    raise Failure("ArchiveDamaged", f"the archive is damaged: {archive}/{_SEAL} cannot be read")


def _step(name: str) -> None:
    print(f"step: {name}", flush=True)
