"""The gRPC messages of `sandboxd`. Only their field numbers and the method paths reach the wire.

They are declared here, in a pool of their own, because generated modules would clash with the
official SDK's in any process that imports both.
"""

from typing import Any, NamedTuple, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message: TypeAlias = Any

PROCESS_SERVICE = "/process.v1.ProcessService"
WATCHER_SERVICE = "/watcher.v1.FileWatcherService"
JOB_SERVICE = "/sandboxd.v1.JobService"  # ours
SIGNAL_TRAILER = "x-sandboxd-signal"  # ours: an exit code of -1 does not say which signal it was

_POOL = descriptor_pool.DescriptorPool()


class _Field(NamedTuple):
    number: int
    type: str | type
    repeated: bool = False
    oneof: str = ""
    """Alone in its group, it is an optional field."""


def _message(name: str, /, **fields: _Field) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", syntax="proto3")
    message = file.message_type.add(name=name)
    groups = list(dict.fromkeys(field.oneof for field in fields.values() if field.oneof))
    for group in groups:
        message.oneof_decl.add(name=group)
    for field_name, field in fields.items():
        declared = message.field.add(name=field_name, number=field.number)
        declared.label = declared.LABEL_REPEATED if field.repeated else declared.LABEL_OPTIONAL
        if isinstance(field.type, str):
            declared.type = getattr(declared, f"TYPE_{field.type.upper()}")
        else:
            declared.type, declared.type_name = declared.TYPE_MESSAGE, f".{field.type.__name__}"
            file.dependency.append(f"{field.type.__name__}.proto")
        if field.oneof:
            declared.oneof_index = groups.index(field.oneof)
    _POOL.Add(file)
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


Empty = _message("Empty")
Duration = _message("Duration", seconds=_Field(1, "int64"), nanos=_Field(2, "int32"))
Variable = _message("Variable", name=_Field(1, "string"), value=_Field(2, "string"))
Terminal = _message("Terminal", cols=_Field(1, "uint32"), rows=_Field(2, "uint32"))
Config = _message(
    "Config",
    command=_Field(1, "string", repeated=True),
    env=_Field(2, Variable, repeated=True),
    cwd=_Field(3, "string"),
)

# Execute and ExecuteWithLimits share these: the second only adds fields.
ExecuteRequest = _message(
    "ExecuteRequest",
    config=_Field(1, Config),
    stdout_limit=_Field(2, "uint64", oneof="stdout_limit_given"),
    stderr_limit=_Field(3, "uint64", oneof="stderr_limit_given"),
    time_limit=_Field(4, Duration),
)
ExecuteResponse = _message(
    "ExecuteResponse",
    exit_code=_Field(1, "int32"),
    stdout=_Field(2, "bytes"),
    stderr=_Field(3, "bytes"),
    termination=_Field(4, "int32"),
    elapsed=_Field(5, Duration),
    stdout_truncated=_Field(6, "bool"),
    stderr_truncated=_Field(7, "bool"),
)
EXITED, TIME_LIMIT_EXCEEDED = 1, 2

StartRequest = _message("StartRequest", config=_Field(1, Config), pty=_Field(2, Terminal))
# What ExecuteRequest and StartRequest have in common, for the audit log.
CommandOnly = _message("CommandOnly", config=_Field(1, Config))
Started = _message("Started", process_id=_Field(1, "int32"))
Exited = _message("Exited", exit_code=_Field(1, "int32"))
StartResponse = _message(
    "StartResponse",
    init=_Field(1, Started, oneof="event"),
    stdout=_Field(2, "bytes", oneof="event"),
    stderr=_Field(3, "bytes", oneof="event"),
    exit=_Field(4, Exited, oneof="event"),
)
AttachRequest = _message(
    "AttachRequest",
    job_id=_Field(1, "string"),
    offset=_Field(2, "uint64"),
    follow=_Field(3, "bool"),
)
StdinRequest = _message(
    "StdinRequest",
    process_id=_Field(1, "int32"),
    input=_Field(2, "bytes", oneof="payload"),
    eof=_Field(3, Empty, oneof="payload"),
)
SignalRequest = _message("SignalRequest", process_id=_Field(1, "int32"), signal=_Field(2, "int32"))
ResizeRequest = _message(
    "ResizeRequest",
    process_id=_Field(1, "int32"),
    cols=_Field(2, "uint32"),
    rows=_Field(3, "uint32"),
)

WatchRequest = _message("WatchRequest", path=_Field(1, "string"), recursive=_Field(2, "bool"))
FileEvent = _message(
    "FileEvent", type=_Field(1, "int32"), path=_Field(2, "string"), error=_Field(4, "string")
)
