import pytest

from api import SetupError
from envtest.programs.cache import cached
from envtest.programs.kubernetes import kubernetes_program


async def test_kubebuilder_assets_win_and_a_wrong_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))
    with pytest.raises(SetupError, match="holds no kube-apiserver"):
        await kubernetes_program("etcd")
    for name in ("kube-apiserver", "etcd"):
        (tmp_path / name).touch()
    assert await kubernetes_program("etcd") == tmp_path / "etcd"


async def test_an_interrupted_fetch_starts_over_and_a_finished_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_CACHE", str(tmp_path))
    found = []

    async def build(folder):
        found.append(list(folder.iterdir()))
        (folder / "part").touch()
        if len(found) == 1:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        await cached("thing", build)
    assert await cached("thing", build) == await cached("thing", build)
    assert found == [[], []]
