"""OpenTelemetry, which is imported only once its variables ask for it, or the producer's program has imported it."""

import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jetfarm.errors import JetfarmError
from jetfarm.protocol import traces
from jetfarm.protocol.traces import Trace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span, Tracer

log = logging.getLogger(__name__)

FLUSH_S = 2.0  # a collector that is away must not hold up an exit
_ASKING = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")

tracer: "Tracer | None" = None  # set while this process exports
_provider: "TracerProvider | None" = None


def is_asked_for() -> bool:
    off = _setting("OTEL_SDK_DISABLED") == "true" or _setting("OTEL_TRACES_EXPORTER") == "none"
    return not off and any(map(_setting, _ASKING))


def exporters() -> "list[type[SpanExporter]]":
    """Those that the variables name. Raises JetfarmError with the way out."""
    from importlib.metadata import entry_points

    if not (importlib.util.find_spec("opentelemetry") and importlib.util.find_spec("opentelemetry.sdk")):
        raise JetfarmError(
            "The OTEL_ variables ask for spans, which need jetfarm's `otel` extra: "
            "run `pip install '.[otel]'` in jetfarm's folder."
        )
    protocol = _setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = {"": "otlp_proto_http", "http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}.get(
        protocol, protocol
    )
    names = [name.strip() for name in (_setting("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    names = [otlp if name == "otlp" else name for name in names]
    known = entry_points(group="opentelemetry_traces_exporter")
    if missing := [name for name in names if name not in known.names]:
        raise JetfarmError(
            f"The OTEL_ variables ask for the exporter {missing[0]!r}, which is not installed. "
            "Install its package, or use OTLP with the protocol http/protobuf, which the `otel` extra has."
        )
    return [known[name].load() for name in names]


def start(role: str) -> None:
    """Export if asked to. A farm that cannot still runs its jobs."""
    global tracer, _provider
    if not is_asked_for():
        return
    try:
        kinds = exporters()
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        own = Resource.create({"service.name": f"jetfarm-{role}", "jetfarm.role": role})
        provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        for kind in kinds:
            provider.add_span_processor(BatchSpanProcessor(kind()))
    except (JetfarmError, ValueError, OSError) as error:
        log.warning("No spans are exported. %s", error)
        return
    # Not the global provider, or FastAPI and vLLM would trace themselves too.
    _provider, tracer = provider, provider.get_tracer("jetfarm")


def stop() -> None:
    global tracer, _provider
    provider, _provider, tracer = _provider, None, None
    if provider:
        flushing = threading.Thread(target=provider.shutdown, name="spans", daemon=True)
        flushing.start()
        flushing.join(FLUSH_S)


def current() -> Trace | None:
    """The span that the producer's own program is in."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    return trace_of(sys.modules["opentelemetry.trace"].get_current_span())


def programs_tracer() -> "Tracer | None":
    """That of a producer's program, while it is in a span that it records."""
    api = sys.modules.get("opentelemetry.trace")
    return api.get_tracer("jetfarm") if api and api.get_current_span().is_recording() else None


def trace_of(span: "Span") -> Trace | None:
    own = span.get_span_context()
    if not own.is_valid:
        return None
    return traces.read(f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}", own.trace_state.to_header())


def begin(
    by: "Tracer", name: str, kind: str, parent: Trace | None, attributes: Mapping[str, str | int], at_ns: int | None
) -> "Span":
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = TraceContextTextMapPropagator().extract(parent.headers if parent else {})
    return by.start_span(name, context, SpanKind[kind], attributes, start_time=at_ns)


def fail(span: "Span", code: str) -> None:
    """By the code alone, since an error's message may quote the prompt."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
