"""Programs from conda-forge. No conda is needed."""

import functools
import hashlib
import tempfile
from pathlib import Path

from api.errors import SetupError
from envtest.programs.cache import cached, progress_bar

_NODE = ("runc==1.4.1", "cni-plugins==1.3.0", "coredns==1.8.4")


async def node_prefix() -> Path:
    return await conda_prefix("runc, CNI and CoreDNS", _NODE)


async def restic_program() -> Path:
    return await conda_prefix("restic", ("restic==0.18.1",)) / "bin" / "restic"


async def seaweedfs_program() -> Path:
    return await conda_prefix("SeaweedFS", ("seaweedfs==4.18",)) / "bin" / "weed"


async def conda_prefix(title: str, specs: tuple[str, ...]) -> Path:
    digest = hashlib.sha256(" ".join(specs).encode()).hexdigest()[:8]
    name = f"{specs[0].replace('==', '-')}-{digest}"
    return await cached(name, functools.partial(_install, title, specs))


async def _install(title: str, specs: tuple[str, ...], prefix: Path) -> None:
    import rattler
    from rattler.install import InstallerReporter

    with progress_bar() as bar, tempfile.TemporaryDirectory(dir=prefix) as downloads:
        task = bar.add_task(f"Fetching {title}", total=None)
        received: list[int] = []

        class Reporter(InstallerReporter):
            def on_download_start(self, cache_entry: int) -> int:
                received.append(0)
                return len(received) - 1

            def on_download_progress(
                self, download_idx: int, progress: int, total: int | None
            ) -> None:
                received[download_idx] = progress
                bar.update(task, completed=sum(received))

        try:
            records = await rattler.solve(
                ["conda-forge"],
                specs,
                gateway=rattler.Gateway(cache_dir=prefix.parent / "repodata"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            size = sum(record.size or 0 for record in records)
            bar.update(task, total=size)
            reporter = Reporter()  # type: ignore[abstract]  # the other callbacks do nothing
            await rattler.install(
                records, prefix, Path(downloads), show_progress=False, reporter=reporter
            )
        except Exception as error:  # rattler's errors share no base class
            raise SetupError(
                f"cannot fetch {title} from conda-forge: {str(error)[:300]}",
                "Check the network, or point KUBEBUILDER_ASSETS at a folder with the programs.",
            ) from None
        bar.update(task, completed=size)
