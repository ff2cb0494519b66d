"""The files of both cgroup versions. The real node has only the one of its machine."""

import pytest

from dataplane.sandboxd.cgroup import Memory, cpu_limit
from dataplane.sandboxd.commands import Command, NativeLauncher
from dataplane.sandboxd.root import Root

V2 = {
    "cpu.max": "150000 100000\n",
    "memory.max": "1000\n",
    "memory.stat": "anon 100\nfile 700\nshmem 20\nslab_reclaimable 50\npagetables 3\n",
    "memory.events": "oom 2\noom_kill 1\n",
}
V1 = {
    "cpu/cpu.cfs_quota_us": "150000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.stat": "cache 700\nrss 103\nshmem 20\ntotal_rss 103\ntotal_shmem 20\n",
    "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1\n",
}
UNLIMITED = {
    "cpu.max": "max 100000\n",
    "memory.max": "max\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("files", [V1, V2])
def test_limits_and_the_memory_that_cannot_be_reclaimed(tmp_path, files):
    assert (cpu_limit(tmp_path), Memory.open(tmp_path)) == (None, None)
    write(tmp_path, files)
    memory = Memory.open(tmp_path)
    assert (cpu_limit(tmp_path), memory.limit(), memory.used(), memory.kernel_kills()) == (
        2,
        1000,
        123,
        1,
    )
    write(tmp_path, {name: UNLIMITED[name] for name in files.keys() & UNLIMITED})
    assert (cpu_limit(tmp_path), Memory.open(tmp_path)) == (None, None)


@pytest.mark.parametrize(
    ("own", "expected"),
    [({}, "1 1 1"), ({"OMP_NUM_THREADS": "4"}, "4 4 1"), ({"MKL_NUM_THREADS": "3"}, "1 3 1")],
)
def test_thread_counts_follow_the_limit_unless_the_user_has_set_them(tmp_path, own, expected):
    env = NativeLauncher(Root(str(tmp_path)), own, cpus=1)(Command(["true"])).env
    assert "{OMP_NUM_THREADS} {MKL_NUM_THREADS} {GOMAXPROCS}".format(**env) == expected
