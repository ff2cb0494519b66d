"""A kind for tests of the framework, as an outside author would declare it."""

import asyncio

from api import Model, ObjectMeta, Resource, Status


class GadgetSpec(Model):
    size: int = 1
    text: str = ""


class GadgetStatus(Status):
    id: str = ""
    phase: str = ""
    count: int = 0


class Gadget(Resource, group="test.example.com", version="v1"):
    spec: GadgetSpec = GadgetSpec()
    status: GadgetStatus = GadgetStatus()


def gadget(name="g", **spec):
    return Gadget(metadata=ObjectMeta(name=name), spec=GadgetSpec(**spec))


async def until(env, holds):
    await env.eventually(lambda: asyncio.sleep(0, holds()))
