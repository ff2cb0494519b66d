"""An author's controllers as a program."""

import asyncio
import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import structlog
from prometheus_client.registry import Collector

from api.client.kubeconfig import own_namespace
from api.crd.definition import crd_for
from api.model import Json
from api.rbac import Permission
from api.resource import Resource
from api.selectors import Selector
from api.yaml import to_yaml
from controller.operator.flags import (
    PRINTING_COMMANDS,
    Options,
    address_in,
    manager_from,
    operator_flags,
    printing_flags,
    start_logging,
)
from controller.operator.manifests import Manifests
from controller.process.flags import CommandLine, UsageError
from controller.process.program import (
    FatalError,
    Service,
    collect_cycles,
    collect_garbage_seldom,
    run_program,
)
from controller.runtime.controller import Controller
from controller.runtime.leader_election import Election, LeadershipLost
from controller.runtime.manager import Check, Manager, Task
from controller.runtime.webhooks.conversion import Converter
from controller.runtime.webhooks.server import Webhook, WebhookOptions

OPERATOR_NAME = re.compile("[a-z]([-a-z0-9]{0,48}[a-z0-9])?")


@dataclass(frozen=True, eq=False)
class Operator:
    """Everything that one program runs. `main` runs it, or prints the manifests that install it."""

    name: str
    """Of its Deployment, its Lease and its roles: up to 50 of a-z, 0-9 and dashes."""
    _: KW_ONLY
    controllers: Sequence[Controller[Any]] = ()
    """They share one cache and one Lease."""
    crds: Sequence[type[Resource]] = ()
    """The kinds that it defines. Of several versions of one kind, the first is stored."""
    webhooks: Sequence[Webhook] = ()
    """Each a `Validator`, a `Defaulter` or a `Converter`."""
    tasks: Sequence[Task] = ()
    """Functions `async def task(manager)` that run only on the leader."""
    checks: Mapping[str, Check] = field(default_factory=dict)
    """Readiness checks, by name."""
    metrics: Sequence[Collector] = ()
    """Your own `prometheus_client` metrics, to serve at /metrics."""
    permissions: Sequence[Permission] = ()
    """What its webhooks and tasks need."""
    selectors: Mapping[type[Resource], Selector] = field(default_factory=dict)
    """Cache only the objects of these kinds whose labels match."""
    setup: Callable[[Manager], object] | None = None
    """Called first, to add anything else to the manager."""
    version: str = "unknown"
    """For --version."""

    def __post_init__(self) -> None:
        if not OPERATOR_NAME.fullmatch(self.name):
            raise ValueError(
                f"{self.name!r} cannot name an operator: use up to 50 lower-case letters, digits"
                " and dashes, starting with a letter"
            )

    def add_to(self, manager: Manager, *, webhooks: bool = True) -> Manager:
        """Put all of it in a manager that you have set up yourself."""
        if self.setup:
            self.setup(manager)
        for part in (*self.controllers, *(self.webhooks if webhooks else ())):
            manager.add(part)
        for task in self.tasks:
            manager.add_task(task)
        for name, check in self.checks.items():
            manager.add_readiness_check(name, check)
        for metric in self.metrics:
            manager.metrics.registry.register(metric)
        manager.require(*self.permissions)
        return manager

    def definitions(self) -> list[Json]:
        """Its CRDs, without the address of any conversion webhook."""
        versions: dict[str, list[type[Resource]]] = {}
        for kind in self.crds:
            versions.setdefault(kind.info.qualified_name, []).append(kind)
        return [crd_for(*kinds, converted=self._converts(*kinds)) for kinds in versions.values()]

    def _converts(self, stored: type[Resource], *others: type[Resource]) -> bool:
        converters = (each for each in self.webhooks if isinstance(each, Converter))
        ours = [c for c in converters if c.stored.info.qualified_name == stored.info.qualified_name]
        if ours and {(c.served, c.stored) for c in ours} != {(other, stored) for other in others}:
            raise TypeError(
                f"`crds` stores {stored.__name__}, so each other version that it lists needs one"
                f" Converter(version, {stored.__name__}), and there may be no others"
            )
        return bool(ours)

    def main(self, arguments: Sequence[str] | None = None) -> NoReturn:
        """The program's entry point. It reads the command line, and exits when it is done."""
        arguments = sys.argv[1:] if arguments is None else arguments
        if arguments and (command := arguments[0]) in PRINTING_COMMANDS:
            flags = printing_flags(self.name, command)
            start = functools.partial(self._print, command)
            sys.exit(run_program(flags, start, arguments[1:], version=self.version))
        run = functools.partial(_Running, self)
        sys.exit(run_program(operator_flags(self.name), run, arguments, version=self.version))

    def _print(self, command: str, command_line: CommandLine) -> int:
        options = printing_flags(self.name, command).read(command_line.given)
        if command == "manifests" and not options["image"]:
            raise UsageError("name the operator's image with --image")
        namespace, namespaced = options["namespace"], options["namespaced"]
        manager = self.add_to(Manager(namespace=namespace if namespaced else None))  # never run
        if namespaced and (wide := [c.label for c in manager.controllers if c.spans_namespaces]):
            raise UsageError(f"the controller {wide[0]} works across namespaces: drop --namespaced")
        if options["sharding"] and not any(each.sharded for each in manager.controllers):
            raise UsageError("no controller has `sharded=True`: drop --sharding")
        manifests = Manifests(
            self.name, namespace, options["image"], namespaced, manager, self.definitions()
        )
        print(to_yaml(manifests.of(command, options["env"], sharding=options["sharding"])), end="")
        return 0


class _Running(Service):
    def __init__(self, operator: Operator, command_line: CommandLine) -> None:
        super().__init__()
        options = operator_flags(operator.name).read(command_line.given)
        start_logging(options, command_line.given)
        lease = Election(
            options["leader-election-id"], options["leader-election-namespace"] or None
        )
        webhooks = _webhook_options(operator, options)
        self._manager = manager_from(
            options,
            lease=lease if options["leader-elect"] else None,
            selectors=operator.selectors,
            webhook_options=webhooks,
            missing_crd_remedy="For the operator's own, apply what its command `crds` prints.",
        )
        operator.add_to(self._manager, webhooks=webhooks is not None)

    def stop(self) -> None:
        self._manager.stop()

    async def run(self) -> None:
        collect_garbage_seldom()
        collecting = asyncio.create_task(collect_cycles(lambda: self._manager.idle))
        try:
            await self._manager.run(handle_signals=False)
        except LeadershipLost as error:
            raise FatalError(error) from None
        finally:
            collecting.cancel()


def _webhook_options(operator: Operator, options: Options) -> WebhookOptions | None:
    address, folder = address_in(options["webhook-bind-address"]), options["webhook-cert-dir"]
    if address and (folder or own_namespace()):
        home, cert_dir = own_namespace() or "", Path(folder) if folder else None
        return WebhookOptions(operator.name, home, address=address, cert_dir=cert_dir)
    if address and operator.webhooks:
        structlog.get_logger().warning("outside a cluster, webhooks need --webhook-cert-dir")
    return None
