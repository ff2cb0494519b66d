"""`sandbox-dns`. Exit codes: 0 stopped, 1 could not start, 2 bad usage."""

import sys
from collections.abc import Mapping, Sequence

from api.sandboxes.policy import SANDBOX_DNS, SANDBOX_DNS_PORT
from dataplane.dns.server import DnsServer
from dataplane.program import ProcessSettings, process_flags, run_program, values_of

SECTIONS = {"Process": process_flags(SANDBOX_DNS_PORT)}
FLAGS = {flag.name: flag for flags in SECTIONS.values() for flag in flags}


def read_settings(given: Mapping[str, str]) -> ProcessSettings:
    return ProcessSettings(**values_of(FLAGS, given))


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(SANDBOX_DNS, SECTIONS, read_settings, DnsServer, arguments)


if __name__ == "__main__":
    sys.exit(main())
