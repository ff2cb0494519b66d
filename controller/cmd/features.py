"""Feature discovery: what this cluster's CRDs and RBAC let the controller do, and why not more."""

import logging
import socket
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import structlog

from api import Client, Key, SandboxActivity, Service
from api.client.kubeconfig import own_namespace
from api.core import WholePod
from api.sandboxes import ADDED_KINDS, SNAPSHOT_KINDS
from controller import Manager, Permission, Settings, add_sandbox_controllers
from controller.cluster_ranges import RANGE_SOURCES
from controller.enforcement.monitor import MONITOR_PERMISSIONS
from controller.hibernation.reconciler import ACTIVITY_PERMISSIONS
from controller.hibernation.resize import RESIZE_PERMISSIONS
from controller.platform import (
    AWS_NETWORK_POLICY_GROUP,
    OPENSHIFT_GROUP,
    Platform,
    api_groups,
    lowered_limits,
    own_name_servers,
)
from controller.process.preflight import check_connection, starting_up, why_unavailable
from controller.snapshot.csi import CSI_KINDS, CSI_PERMISSIONS


class Features:
    """The optional features that can run here. `discover` turns off the rest, and records why."""

    def __init__(self, options: Mapping[str, Any], settings: Settings) -> None:
        self._options, self._namespace = options, options["namespace"] or None
        self.settings = self._configured = settings
        self.sandbox_dns = False
        self.own_pod: WholePod | None = None
        """The controller's pod, if it may run canary pods beside it."""
        self._missing: dict[str, tuple[int, str]] = {}

    async def discover(self) -> None:
        """Raises SetupError. It starts afresh each time, so it can be retried."""
        self.settings, self.sandbox_dns, self._missing = self._configured, False, {}
        async with Client(self._options["kubeconfig"] or None) as client:
            await check_connection(client)
            await self._discover_policies(client)
            if self.settings.hibernation:
                await self._discover_snapshots(client)
            await self._discover_platform(client)
            if self.settings.policies or self.settings.extensions:
                await self._discover_ranges(client)
                await self._discover_enforcement_check(client)

    def log_findings(self) -> None:
        if self.settings.platform != Platform():
            structlog.get_logger().info("found the platform", **asdict(self.settings.platform))
        for feature, (level, cause) in self._missing.items():
            structlog.get_logger().log(level, f"running without {feature}", cause=cause)

    async def _discover_policies(self, client: Client) -> None:
        cause = "--policies is false" if self._options["policies"] == "false" else ""
        if self._options["policies"] == "auto":  # an install may have the original's CRDs or RBAC
            trial = Manager()  # never run: it only collects what the controllers declare
            wanted = replace(self.settings, policies=True, dedicated_namespaces=False)
            add_sandbox_controllers(trial, wanted)
            cause = await why_unavailable(client, ADDED_KINDS, trial.permissions(), self._namespace)
        policies = self._has("policies and the short form", cause, logging.INFO)
        hibernation = resize = False
        if policies:
            kinds = [SandboxActivity]
            cause = await why_unavailable(client, kinds, ACTIVITY_PERMISSIONS, self._namespace)
            hibernation = self._has("hibernation", cause)
            if hibernation:
                cause = await why_unavailable(client, [], RESIZE_PERMISSIONS, self._namespace)
                resize = self._has("resizing frozen pods", cause)
            needed = [Permission(Service, "list", "watch")]
            cause = await why_unavailable(client, [], needed, self.settings.home_namespace)
            self.sandbox_dns = self._has("names for peers", cause)
        self.settings = replace(
            self.settings, policies=policies, hibernation=hibernation, resize=resize
        )

    async def _discover_snapshots(self, client: Client) -> None:
        def needs(snapshots: bool) -> list[Permission]:
            add_sandbox_controllers(trial := Manager(), replace(self.settings, snapshots=snapshots))
            return trial.permissions()

        granted = needs(False)
        needed = [each for each in needs(True) if each not in granted]
        cause = await why_unavailable(client, SNAPSHOT_KINDS, needed, self._namespace)
        if snapshots := self._has("snapshots and forks", cause):
            cause = await why_unavailable(client, CSI_KINDS, CSI_PERMISSIONS, self._namespace)
            self._has("CSI snapshots", cause, logging.INFO)
        self.settings = replace(self.settings, snapshots=snapshots, csi_snapshots=not cause)

    async def _discover_platform(self, client: Client) -> None:
        groups, settings = await api_groups(client), self.settings
        chosen, limits = self._options["unique-pod-prefixes"], tuple[str, ...]()
        if settings.policies:  # only the short form has limits of our choosing
            namespace = self._namespace or own_namespace() or "default"
            limits = await lowered_limits(client, namespace, settings.runtime_image)
        platform = Platform(
            shares_rules_by_name=chosen == "true"
            or (chosen == "auto" and AWS_NETWORK_POLICY_GROUP in groups),
            openshift=OPENSHIFT_GROUP in groups,
            lowered_limits=limits,
            name_servers=own_name_servers(),
        )
        self.settings = replace(settings, platform=platform)

    async def _discover_ranges(self, client: Client) -> None:
        sources = []
        for kind in RANGE_SOURCES:
            needed = [Permission(kind, "get", "list", "watch")]
            cause = await why_unavailable(client, [kind], needed, None)
            if self._has(f"the ranges of {kind.info.plural}", cause):
                sources.append(kind)
        self.settings = replace(self.settings, range_sources=tuple(sources))

    async def _discover_enforcement_check(self, client: Client) -> None:
        check = "the check that NetworkPolicy is enforced"
        if self._options["allow-unenforced-network-policy"]:
            self._has(check, "--allow-unenforced-network-policy is set")
            return
        # Only a pod knows an image that the cluster can run, so a local process starts no canaries.
        if namespace := own_namespace():
            cause = await why_unavailable(client, [], MONITOR_PERMISSIONS, namespace)
            if not self._has(check, cause):
                return
            with starting_up():
                self.own_pod = await client.find(WholePod, Key(namespace, socket.gethostname()))
        if self.own_pod is None:
            self._has(check, "the controller does not run in a pod of this cluster", logging.INFO)

    def _has(self, feature: str, why_not: str, level: int = logging.WARNING) -> bool:
        if why_not:
            self._missing[feature] = level, why_not
        return not why_not
