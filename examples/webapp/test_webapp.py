import pytest
from webapp import Replicas, WebApp, WebAppSpec, operator

from api import Invalid, ObjectMeta
from api.kinds.apps_v1 import Deployment


def app(**spec):
    return WebApp(metadata=ObjectMeta(name="shop"), spec=WebAppSpec(image="shop:1", **spec))


def container_of(deployment):
    return deployment.spec.template.spec.containers[0]


async def test_an_edit_leaves_what_the_autoscaler_and_people_have_set(env):
    await env.start(operator)
    shop = await env.create(app(env={"OLD": "1"}, replicas=Replicas(min=3)))
    deployment = await env.until_exists(Deployment, "shop")
    await env.until(shop, lambda found: found.status.ready_replicas == 3)  # the real autoscaler
    target = ("--namespace", env.namespace, "deployment/shop")
    await env.cluster.kubectl("set", "resources", *target, "--limits=memory=1Gi")
    await env.cluster.kubectl("rollout", "restart", *target)

    await env.patch(shop, {"spec": {"image": "shop:2", "env": {"OLD": None}}})
    await env.until(shop, lambda found: found.status.holds("Ready"))

    deployment = await env.get(deployment)
    assert (container_of(deployment).image, container_of(deployment).env) == ("shop:2", [])
    assert deployment.spec.replicas == 3
    assert container_of(deployment).resources.limits == {"memory": "1Gi"}
    assert "kubectl.kubernetes.io/restartedAt" in deployment.spec.template.metadata.annotations


async def test_the_server_checks_the_bounds_against_each_others_defaults(env):
    await env.start(operator)
    with pytest.raises(Invalid, match="min is over max"):
        await env.create(app(replicas=Replicas(min=11)))
