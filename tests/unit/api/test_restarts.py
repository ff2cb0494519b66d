import msgspec
import pytest

from api import Pod
from api.sandboxes.restarts import last_restart

ENDED = {"terminated": {"exitCode": 3, "reason": "Error", "finishedAt": "noon"}}
RUNNING, WAITING = {"running": {}}, {"waiting": {}}


@pytest.mark.parametrize(
    ("state", "last_state", "count", "ends", "told"),
    [
        (WAITING, {}, 0, 0, ""),
        (RUNNING, {}, 0, 0, ""),
        (ENDED, {}, 0, 1, ""),
        (WAITING, ENDED, 0, 1, "was restarted at noon after exiting with 3 (Error)"),
        (RUNNING, ENDED, 1, 1, "was restarted at noon after exiting with 3 (Error)"),
        (RUNNING, {}, 1, 1, "was restarted, and its node no longer knows why"),
        (ENDED, ENDED, 1, 2, "was restarted at noon after exiting with 3 (Error)"),
    ],
)
def test_each_end_counts_once_and_each_restart_is_told(state, last_state, count, ends, told):
    status = {"name": "main", "state": state, "lastState": last_state, "restartCount": count}
    pod = msgspec.convert({"metadata": {}, "status": {"containerStatuses": [status]}}, Pod)
    assert pod.status.container_statuses[0].ends == ends
    assert last_restart(pod).removeprefix('container "main" ').partition(". ")[0] == told
