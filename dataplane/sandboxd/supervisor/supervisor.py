"""Responds to each system call that the filter hands us: records it, refuses it, or attests to it.

It runs in process 1, which sandbox code can neither signal nor trace. If it cannot read a call, it
refuses that.
"""

import asyncio
import contextlib
import copy
import errno
import functools
import ipaddress
import os
import secrets
import select
import shlex
import signal
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Literal

from api.supervision import (
    ATTESTATION_MARK,
    LONGEST_TEXT,
    NOT_ASKED,
    Attestation,
    Observation,
    Rule,
    Supervision,
    encode_line,
    key_digest,
)
from dataplane.sandboxd import procfs
from dataplane.sandboxd.commands import Command
from dataplane.sandboxd.errors import CallError, Code, as_text
from dataplane.sandboxd.freezer import Freezer
from dataplane.sandboxd.landlock import NoLandlock, close_other_processes
from dataplane.sandboxd.process import FileAction
from dataplane.sandboxd.supervisor import seccomp
from dataplane.sandboxd.supervisor.callers import Caller, Destination
from dataplane.sandboxd.supervisor.matching import HostAddresses, Matcher
from dataplane.sandboxd.supervisor.programs import Program, Programs, identity_of
from dataplane.sandboxd.supervisor.record import Record
from dataplane.sandboxd.supervisor.relay import connected_pair, relay_to_proxy
from dataplane.sandboxd.supervisor.seccomp import Notification
from dataplane.sandboxd.supervisor.spawner import Spawner
from dataplane.sandboxd.transparent_proxy import Gateway

_CURRENT_FOLDER = -100 & 0xFFFFFFFF
_DNS_PORT = 53
_MOST_TASKS = 512


class Unsupervised(Exception):
    """This kernel or runtime cannot. The message says why."""


class Supervisor:
    def __init__(self, asked: Supervision, freezer: Freezer, gateway: Gateway | None) -> None:
        self._asked, self._freezer, self._gateway = asked, freezer, gateway
        self._key = secrets.token_hex(16)
        self.record = Record(key_digest(self._key))
        self._matcher, self._programs = Matcher(asked.rules), Programs()
        self._addresses = HostAddresses(self._matcher.exact_hosts if asked.resolve else ())
        self._spawner, self._spawning = Spawner(), ("", "")
        self._own_vector = Caller(os.getpid()).vector_if_shown()
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopped: asyncio.Event | None = None
        """Set once a rule's freeze has reached every process."""
        self._interrupted: set[int] = set()
        self._handlers: dict[str, Callable[[Notification, Caller], None]] = {
            **dict.fromkeys(("execve", "execveat"), self._exec),
            **dict.fromkeys(("sendto", "sendmsg", "sendmmsg"), self._send),
            "brk": self._loading,
            "connect": self._connect,
        }

    def start(self, top_folders: Sequence[str]) -> None:
        """Raises Unsupervised. `top_folders` are those of /."""
        try:
            self._listener, lack = self._spawner.set_up(lambda: self._confine(top_folders))
        except Unsupervised as error:
            self.record.set_state(unidentified=str(error))
            raise
        self.record.set_state(unidentified=lack)
        self._waiting = select.poll()
        self._waiting.register(self._listener.descriptor, select.POLLIN)
        asyncio.get_running_loop().add_reader(self._listener.descriptor, self._serve_one)

    def _confine(self, top_folders: Sequence[str]) -> tuple[seccomp.Listener, str]:
        """With why programs have no identity, if they have none."""
        if os.getpid() != 1:
            raise Unsupervised("sandboxd is not process 1, so sandbox code could stop it")
        if procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip() in ("2", "3"):
            raise Unsupervised("the node's kernel.yama.ptrace_scope hides each process from us")
        try:
            listener = seccomp.install(guard_identity=self._asked.identify)
        except OSError as error:
            cause = f"this kernel or runtime has no seccomp user notification ({error.strerror})"
            raise Unsupervised(cause) from None
        if not self._asked.identify:
            return listener, NOT_ASKED
        try:
            close_other_processes(top_folders)
        except NoLandlock as error:
            return listener, f"one process could write to another's memory, as {error}"
        if procfs.read("/proc/sys/kernel/randomize_va_space").strip() == "0":
            return listener, "the node's kernel.randomize_va_space is 0"
        return listener, ""

    def spawn(self, path: str, command: Command, actions: Sequence[FileAction]) -> int:
        """In place of `process.spawn`. Raises CallError if a rule refuses it."""
        if rule := self.record.state.frozen_by:
            cause = f'the detection rule "{rule}" has frozen this sandbox; see `sandboxctl audit`'
            raise CallError(Code.FAILED_PRECONDITION, cause)
        path, title = os.path.join(command.cwd, path), command.title
        seen = Observation("exec", time.time(), program=path, parent_pid=1, parent="sandboxd")
        seen.arguments, seen.command = shlex.join(command.arguments)[:LONGEST_TEXT], title
        matched = self._matcher.for_program(path, command.arguments)
        if not (matched and matched.action == "refuse"):
            self._spawning = (path, title)
            try:
                seen.pid = self._spawner.spawn(
                    path,
                    command.arguments,
                    command.env,
                    actions,
                    self._listener.descriptor,
                    self._serve_one,
                )
            finally:
                self._spawning = ("", "")
        if refusing := self._observe(seen, matched):
            raise CallError(
                Code.PERMISSION_DENIED,
                f'{command.arguments[0]}: the detection rule "{refusing}" refuses it',
            )
        return seen.pid

    def thaw(self) -> None:
        self.record.set_state(frozen_by="")
        self._freezer.release(self)

    def _serve_one(self) -> None:
        if not self._waiting.poll(0):  # `spawn` may have taken it
            return
        with contextlib.suppress(FileNotFoundError):  # the caller has been interrupted
            call = self._listener.receive()
            with contextlib.closing(Caller(call.thread)) as caller:
                try:
                    self._handlers[call.call](call, caller)
                except OSError as error:
                    self._listener.finish(call, error.errno or errno.EACCES)
                except BaseException:
                    self._listener.finish(call, errno.EACCES)
                    raise

    # Programs

    def _exec(self, call: Notification, caller: Caller) -> None:
        # Our own child has our memory until this call. So its vector is ours, or hidden like ours.
        if (vector := caller.vector_if_shown()) in (b"", self._own_vector):
            if not (self._spawning[0] and caller.lineage.parent == 1):
                return self._listener.finish(call, errno.EACCES)
            self._programs.note_exec(caller, b"", *self._spawning)
            return self._listener.proceed(call)
        folder, path_at, arguments_at = (
            call.arguments if call.call == "execveat" else [_CURRENT_FOLDER, *call.arguments]
        )[:3]
        folder &= 0xFFFFFFFF
        path = caller.absolute(
            asked := caller.text(path_at), None if folder == _CURRENT_FOLDER else folder
        )
        is_shared = asked and not path.startswith(("/proc/", "/dev/"))  # those are each process's
        if is_shared and not os.stat(path).st_mode & 0o111:  # most attempts only search the PATH
            return self._listener.finish(call, errno.EACCES)
        if path == "/proc/self/exe":  # as BusyBox starts its commands
            path = caller.executable
        program, arguments = self._programs.of(caller, vector), caller.texts(arguments_at)
        if program.sockets and any(
            caller.inode(each) in program.sockets and not caller.flags(each) & os.O_CLOEXEC
            for each in caller.descriptors()
        ):
            return self._listener.finish(call, errno.EACCES)  # the new program would inherit it
        seen = self._observation("exec", caller, program)
        seen.program, seen.arguments = path.replace("/./", "/"), shlex.join(arguments)
        if not (refusing := self._observe(seen, self._matcher.for_program(path, arguments))):
            self._programs.note_exec(caller, vector, path, program.command)
        return self._respond(call, refused=bool(refusing))

    def _loading(self, call: Notification, caller: Caller) -> None:
        with contextlib.suppress(OSError):  # it then has no identity
            is_new = self._programs.is_starting(caller.thread)
            program = is_new and self._programs.note_loading(caller, caller.file("auxv"))
            if program and self._asked.detect and not _was_announced(program):
                # Another thread or a link has changed the path since we read it.
                seen = self._observation("exec", caller, program)
                if self._observe(seen, self._matcher.for_program(program.path, ())):
                    os.kill(caller.pid, signal.SIGKILL)
        self._listener.proceed(call)

    # Connections

    def _connect(self, call: Notification, caller: Caller) -> None:
        descriptor, at, size = call.arguments[:3]
        if (destination := caller.destination(at, size)) is None:
            return self._listener.proceed(call)
        protocol, gateway = caller.protocol(descriptor & 0xFFFFFFFF), self._gateway
        if (
            gateway
            and (host := gateway.host_behind(str(destination.address), destination.port))
            is not None
        ):
            if not protocol.startswith("TCP"):  # as when getaddrinfo sorts its results
                return self._listener.proceed(call)
            return self._attest(call, caller, gateway, host, is_ipv6=protocol.endswith("v6"))
        return self._direct(call, caller, [destination], protocol)

    def _send(self, call: Notification, caller: Caller) -> None:
        if call.call == "sendto":
            destinations, passed = [caller.destination(*call.arguments[4:6])], []
        else:
            count = call.arguments[2] if call.call == "sendmmsg" else 1
            messages = list(caller.messages(call.arguments[1], count))
            destinations = [each.destination for each in messages]
            passed = [descriptor for each in messages for descriptor in each.descriptors]
        own = passed and self._programs.of(caller, caller.file("auxv")).sockets
        if own and any(caller.inode(each) in own for each in passed):
            return self._listener.finish(call, errno.EACCES)
        if not (named := [*dict.fromkeys(filter(None, destinations))]):
            return self._listener.proceed(call)
        return self._direct(call, caller, named, caller.protocol(call.arguments[0] & 0xFFFFFFFF))

    def _direct(
        self, call: Notification, caller: Caller, destinations: list[Destination], protocol: str
    ) -> None:
        """The kernel makes the call, and the NetworkPolicy decides what becomes of it."""
        if not self._asked.detect:
            return self._listener.proceed(call)
        program = self._programs.of(caller, caller.file("auxv"))
        base = self._observation("connect", caller, program)
        base.protocol = protocol.removesuffix("v6").lower()

        def decide() -> bool:
            return any([self._observe_direct(copy.copy(base), each) for each in destinations])  # noqa: C419

        is_remote = any(not each.address.is_loopback for each in destinations)
        is_unsure = is_remote and self._addresses.refresh() and destinations[0].port != _DNS_PORT
        if not is_unsure or len(self._tasks) >= _MOST_TASKS:
            return self._respond(call, refused=decide())

        async def decide_once_sure() -> None:
            await self._addresses.until_looked_up()
            refused = decide()
            with contextlib.suppress(FileNotFoundError):
                if self._matcher.refuses_hosts:
                    self._respond(call, refused=refused)

        self._start(decide_once_sure())
        return None if self._matcher.refuses_hosts else self._listener.proceed(call)

    def _observe_direct(self, seen: Observation, destination: Destination) -> str:
        seen.address, seen.port = str(destination.address), destination.port
        hosts = self._addresses.at(seen.address)
        if self._gateway and (named := self._gateway.hosts.get(seen.address)):  # on another port
            hosts = [named]
        seen.host = next(iter(hosts), "")
        return self._observe(seen, self._matcher.for_destination(hosts, destination))

    def _respond(self, call: Notification, *, refused: bool) -> None:
        if self._stopped and not self._stopped.is_set():
            self._start(self._respond_once(self._stopped, call, refused=refused))
        elif refused:
            self._listener.finish(call, errno.EACCES)
        else:
            self._listener.proceed(call)

    async def _respond_once(
        self, stopped: asyncio.Event, call: Notification, *, refused: bool
    ) -> None:
        """So that the caller runs no further before the freeze."""
        await stopped.wait()
        try:
            self._respond(call, refused=refused)
        except FileNotFoundError:  # before Linux 5.19, it makes the call again after the thaw
            self._interrupted.add(call.thread)

    def _attest(
        self, call: Notification, caller: Caller, gateway: Gateway, host: str, *, is_ipv6: bool
    ) -> None:
        """`host` is empty if the program calls the proxy itself."""
        program = self._programs.of(caller, caller.file("auxv"))
        base, descriptor = (
            self._observation("connect", caller, program),
            call.arguments[0] & 0xFFFFFFFF,
        )
        base.protocol, base.via_gateway = "tcp", True
        judge = functools.partial(self._observe_by_name, base)
        if len(self._tasks) >= _MOST_TASKS:
            return self._listener.finish(call, errno.ENOBUFS)
        if host and judge(host, 443):
            return self._respond(call, refused=True)
        names, fault = identity_of(program, caller)
        texts = [as_text(each)[:LONGEST_TEXT] for each in (program.path, fault, *names)]
        attestation = ATTESTATION_MARK + encode_line(
            Attestation(self._key, texts[0], tuple(texts[2:]), texts[1])
        )
        ours, theirs = connected_pair(is_ipv6=is_ipv6)
        with theirs, contextlib.ExitStack() as unless_given:
            unless_given.enter_context(ours)
            theirs.setblocking(not caller.flags(descriptor) & os.O_NONBLOCK)
            self._listener.replace_descriptor(call, descriptor, theirs.fileno())
            if names and self._asked.identify:
                program.note_socket(os.fstat(theirs.fileno()).st_ino)
            self._listener.finish(call)
            unless_given.pop_all()
        return self._start(
            gateway.tunnel(ours, host, attestation)
            if host
            else relay_to_proxy(ours, gateway, attestation, judge)
        )

    def _observe_by_name(self, seen: Observation, host: str, port: int) -> str:
        seen.host, seen.port, destination = host, port, None
        with contextlib.suppress(ValueError):
            destination = Destination(ipaddress.ip_address(host), port)
        return self._observe(seen, self._matcher.for_destination([host], destination))

    # The record

    def _observation(
        self, kind: Literal["exec", "connect"], caller: Caller, program: Program
    ) -> Observation:
        seen = Observation(kind, time.time(), program=program.path, command=program.command)
        if self._asked.detect:
            seen.pid, seen.parent_pid, seen.parent = caller.pid, caller.lineage.parent, "sandboxd"
            with contextlib.suppress(OSError):
                seen.parent = (
                    Caller(seen.parent_pid).executable if seen.parent_pid != 1 else seen.parent
                )
        return seen

    def _observe(self, seen: Observation, rule: Rule | None) -> str:
        """Returns the name of the rule, if that refuses it."""
        if rule:
            seen.rule, seen.refused = rule.name, rule.action == "refuse"
            is_repeat = seen.pid in self._interrupted
            self._interrupted.discard(seen.pid)
            seen.froze = rule.freeze and not (self.record.state.frozen_by or is_repeat)
        if seen.froze:
            self.record.set_state(frozen_by=seen.rule)
            self._stopped = self._freezer.start_holding(self)
        if self._asked.detect:
            self.record.add(seen)
        return seen.rule if seen.refused else ""

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _was_announced(program: Program) -> bool:
    """Whether it is what its execve named, or that is a script."""
    if program.path == program.invoked_as:
        return True
    with contextlib.suppress(OSError):
        if os.path.samefile(program.path, program.invoked_as):
            return True
        descriptor = os.open(program.invoked_as, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        with open(descriptor, "rb") as file:
            return file.read(2) == b"#!"
    return False
