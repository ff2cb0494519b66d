"""OpenTelemetry spans. An object's trace-context annotation is the parent of its spans."""

import contextlib
import json
from collections.abc import Mapping
from contextlib import AbstractContextManager

from api.errors import SetupError
from api.frozen import EMPTY
from api.resource import Resource
from api.sandboxes.names import TRACE_CONTEXT

_NO_SPAN = contextlib.nullcontext()


class Tracer:
    """Records nothing."""

    def span(
        self, name: str, parent: Resource | None = None, attributes: Mapping[str, str] = EMPTY
    ) -> AbstractContextManager[object]:
        return _NO_SPAN

    def context_for(self, obj: Resource) -> str | None:
        """The annotation that `obj` has or, inside a span, the one that it should be given."""
        return obj.annotations.get(TRACE_CONTEXT)

    def flush(self) -> None:
        """Send what is pending, before the process exits."""


class OtlpTracer(Tracer):
    """Exports by OTLP/gRPC, as the OTEL_EXPORTER_OTLP_* variables say."""

    def __init__(self, service: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource as Origin
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            raise SetupError(
                "tracing needs OpenTelemetry", "Install this package with its `tracing` extra."
            ) from None
        self._provider = TracerProvider(resource=Origin.create({"service.name": service}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer(service)
        self._propagator = TraceContextTextMapPropagator()

    def span(
        self, name: str, parent: Resource | None = None, attributes: Mapping[str, str] = EMPTY
    ) -> AbstractContextManager[object]:
        context = self._propagator.extract(_carrier(parent)) if parent else None
        return self._tracer.start_as_current_span(name, context, attributes=attributes)

    def context_for(self, obj: Resource) -> str | None:
        if present := super().context_for(obj):
            return present
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier)
        return json.dumps(carrier, separators=(",", ":")) if carrier else None

    def flush(self) -> None:
        self._provider.shutdown()


def _carrier(obj: Resource) -> dict[str, str]:
    """Users write this annotation. One that makes no sense starts a new trace."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        entries = json.loads(obj.annotations.get(TRACE_CONTEXT, "{}")).items()
        return {key: value for key, value in entries if isinstance(value, str)}
    return {}
