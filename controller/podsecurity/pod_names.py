"""Names for pods where the network plugin shares rules by name. No I/O.

AWS's network policy agent gives one firewall to all the pods of a namespace and node whose names
agree up to the last dash, and adds up their rules. So there, each pod needs a prefix of its own.
"""

from api import Sandbox
from controller.settings import Settings

# What follows the unique part of a name.
ENDING = "-0"

_LONGEST_STEM = 52  # so that the name is also a host name


def prefix_of(pod_name: str) -> str:
    return pod_name.rpartition("-")[0] or pod_name


def pod_name_for(sandbox: Sandbox, settings: Settings) -> str:
    """The same for each of its pods, because SDKs remember it, but not for a later Sandbox."""
    if not settings.platform.shares_rules_by_name:
        return sandbox.name
    return f"{stem_of(sandbox)}-{sandbox.uid[:8]}{ENDING}"  # no user can choose a UID


def stem_of(sandbox: Sandbox) -> str:
    return sandbox.name[:_LONGEST_STEM].rstrip("-.")


def may_share_rules(pod_name: str, settings: Settings) -> bool:
    """For a pool member's pod, which may have been named before the platform was known."""
    return settings.platform.shares_rules_by_name and not pod_name.endswith(ENDING)
