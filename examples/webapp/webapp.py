"""An application operator that shares its Deployment with an autoscaler and with people.

`ensure` owns only the fields that are written here. `replicas` is not, so it is the autoscaler's.
"""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from api import EMPTY, Condition, LabelSelector, Model, ObjectMeta, Resource, Status, validation
from api.kinds import autoscaling_v2 as scaling
from api.kinds import core_v1 as core
from api.kinds.apps_v1 import Deployment, DeploymentSpec
from controller import Context, Controller, Operator, child_of, report_not_ready, reported_as


class Replicas(Model):
    min: Annotated[int, Meta(ge=1)] = 1
    max: Annotated[int, Meta(ge=1)] = 10


class WebAppSpec(Model):
    image: str
    port: Annotated[int, Meta(ge=1, le=65535)] = 8080
    env: Mapping[str, str] = EMPTY
    replicas: Annotated[Replicas, validation("self.min <= self.max", "min is over max")] = (
        Replicas()
    )
    """The bounds for its autoscaler."""


class WebAppStatus(Status):
    ready_replicas: int = 0


class WebApp(Resource, group="apps.example.com", version="v1"):
    """A Deployment with a Service and a HorizontalPodAutoscaler."""

    spec: WebAppSpec
    status: WebAppStatus = WebAppStatus()


async def reconcile(app: WebApp, ctx: Context) -> None:
    with reported_as("Refused"):
        deployment = await ctx.ensure(deployment_for(app))
        await ctx.ensure(service_for(app))
        await ctx.ensure(autoscaler_for(app))
    await ctx.set_status(app, WebAppStatus(ready_replicas=deployment.status.ready_replicas or 0))
    if deployment.status.holds("Available"):
        await ctx.set_condition(app, Condition.true("Ready", "Available"))
    else:
        await ctx.set_condition(app, Condition.false("Ready", "Unavailable"))


def labels_of(app: WebApp) -> dict[str, str]:
    return {"apps.example.com/webapp": app.name}


def deployment_for(app: WebApp) -> Deployment:
    container = core.Container(
        name="app",
        image=app.spec.image,
        env=[core.EnvVar(name=name, value=value) for name, value in app.spec.env.items()],
        ports=[core.ContainerPort(container_port=app.spec.port)],
        resources=core.ResourceRequirements(requests={"cpu": "0.1"}),
    )
    template = core.PodTemplateSpec(
        metadata=ObjectMeta(labels=labels_of(app)), spec=core.PodSpec(containers=[container])
    )
    spec = DeploymentSpec(selector=LabelSelector(match_labels=labels_of(app)), template=template)
    return Deployment(metadata=child_of(app), spec=spec)


def service_for(app: WebApp) -> core.Service:
    port = core.ServicePort(port=80, target_port=app.spec.port)
    spec = core.ServiceSpec(selector=labels_of(app), ports=[port])
    return core.Service(metadata=child_of(app), spec=spec)


def autoscaler_for(app: WebApp) -> scaling.HorizontalPodAutoscaler:
    target = scaling.CrossVersionObjectReference(
        api_version="apps/v1", kind="Deployment", name=app.name
    )
    bounds = app.spec.replicas
    spec = scaling.HorizontalPodAutoscalerSpec(
        scale_target_ref=target, min_replicas=bounds.min, max_replicas=bounds.max
    )
    return scaling.HorizontalPodAutoscaler(metadata=child_of(app), spec=spec)


webapps = Controller(
    WebApp,
    reconcile,
    owns=[Deployment, core.Service, scaling.HorizontalPodAutoscaler],
    on_error=report_not_ready,
)
operator = Operator("webapp", crds=[WebApp], controllers=[webapps])

if __name__ == "__main__":
    operator.main()
