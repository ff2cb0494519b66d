import pytest

from api.sandboxes.workspace import workspace_outlives_pod
from tests.support import pod_template, sandbox, volume

ELSEWHERE = {"env": [{"name": "SANDBOX_BASE_DIR", "value": "/data/work"}]}
VOLUMES = [
    {"name": "scratch", "emptyDir": {}},
    {"name": "generic", "ephemeral": {}},
    {"name": "mine", "persistentVolumeClaim": {"claimName": "mine"}},
]


@pytest.mark.parametrize(
    ("mounts", "container", "outlives"),
    [
        ({}, {}, False),
        ({"/workspace": "data"}, {}, True),
        ({"/workspace/": "mine"}, {}, True),
        ({"/app": "data"}, {}, True),
        ({"/workspace": "scratch"}, {}, False),
        ({"/workspace": "generic"}, {}, False),
        ({"/workspace/part": "data"}, {}, False),
        ({"/work": "data"}, {}, False),
        ({"/data": "data"}, {}, False),
        ({"/data": "data"}, ELSEWHERE, True),
        ({"/data": "data", "/data/work": "scratch"}, ELSEWHERE, False),
        ({"/workspace": "data"}, ELSEWHERE, False),
        ({"/data": "data"}, {"args": ["--root-dir", "/data"]}, True),
        ({"/data": "data"}, {**ELSEWHERE, "command": ["sandboxd", "--root-dir=/tmp"]}, False),
    ],
)
def test_a_workspace_outlives_its_pod_only_on_a_lasting_volume(mounts, container, outlives):
    mounted = [{"mountPath": path, "name": name} for path, name in mounts.items()]
    pod = pod_template(container={**container, "volumeMounts": mounted}, volumes=VOLUMES)
    box = sandbox(pod_template=pod, volume_claim_templates=(volume("data"),))
    assert workspace_outlives_pod(box) is outlives
