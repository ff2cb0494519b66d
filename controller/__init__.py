"""Write controllers for any kind. The sandbox reconcilers are built from these same parts."""

from api.rbac import Permission
from controller.builtin import add_sandbox_controllers
from controller.process.logs import configure_logging
from controller.runtime.batches import slow_start
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.controller import Controller, RequeueAfter, Watch, generation_changed
from controller.runtime.errors import RetryError, TerminalError
from controller.runtime.finalizers import Finalizer
from controller.runtime.leader_election import Election, LeadershipLost
from controller.runtime.manager import Manager
from controller.runtime.ownership import child_of
from controller.settings import Settings

__all__ = [
    "Cache",
    "Context",
    "Controller",
    "Election",
    "Finalizer",
    "LeadershipLost",
    "Manager",
    "Permission",
    "RequeueAfter",
    "RetryError",
    "Settings",
    "TerminalError",
    "Watch",
    "add_sandbox_controllers",
    "child_of",
    "configure_logging",
    "generation_changed",
    "slow_start",
]
