"""Write controllers for any kind. The sandbox reconcilers use the framework by these names too."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from api.rbac import Permission
    from controller.builtin import add_sandbox_controllers
    from controller.process.logs import configure_logging
    from controller.runtime.batches import slow_start
    from controller.runtime.cache import Cache
    from controller.runtime.context import Context
    from controller.runtime.controller import (
        Controller,
        Finalizer,
        RequeueAfter,
        Watch,
        generation_changed,
        same_key,
    )
    from controller.runtime.errors import (
        ReconcileError,
        RetryError,
        TerminalError,
        WaitingError,
        report_not_ready,
        reported_as,
    )
    from controller.runtime.leader_election import Election, LeadershipLost
    from controller.runtime.manager import Manager
    from controller.runtime.ownership import child_of, controller_reference
    from controller.settings import Settings
else:
    _MODULES = (
        "process.logs runtime.controller runtime.errors runtime.manager runtime.ownership"
        " runtime.batches settings builtin"
    )

    def __getattr__(name):
        """Names load at first use, so that a program that needs no sandbox kind loads none."""
        for module in _MODULES.split() if name in __all__ else ():
            if found := getattr(importlib.import_module(f"controller.{module}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Cache",
    "Context",
    "Controller",
    "Election",
    "Finalizer",
    "LeadershipLost",
    "Manager",
    "Permission",
    "ReconcileError",
    "RequeueAfter",
    "RetryError",
    "Settings",
    "TerminalError",
    "WaitingError",
    "Watch",
    "add_sandbox_controllers",
    "child_of",
    "configure_logging",
    "controller_reference",
    "generation_changed",
    "report_not_ready",
    "reported_as",
    "same_key",
    "slow_start",
]
