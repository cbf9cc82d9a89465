"""gRPC with JSON bodies, where every call must show that it knows the application's secret."""

import hmac
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # failures reach the caller, with their cause
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # names resolve as they do for Spark

import grpc

from zc_serializer import fallback
from zc_serializer.space.channel import Unavailable

METADATA = "metadata"  # the metadata server as an audience; an agent's is its member number
REQUEST_BYTES = 1 << 18
RESPONSE_BYTES = 8 << 20
_HEADER = "zc-token"
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two applications would share a port, and each other's calls
    ("grpc.max_receive_message_length", REQUEST_BYTES),
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 10_000),
    ("grpc.http2.max_ping_strikes", 0),  # clients ping for as long as they wait
    # A reader that vanishes in mid-transfer must not keep its thread.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 0),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLIENT_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", RESPONSE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.client_idle_timeout_ms", 60_000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
_REFUSALS = {grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT}


class Unreachable(Unavailable):
    """No answer came from the right server. Asking again may help."""


def target(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def token(secret: str, audience: str) -> str:
    """Good for one server only, so whoever takes over a dead server's port learns nothing."""
    return hmac.new(secret.encode(), audience.encode(), "sha256").hexdigest()


class Client:
    """Raises Unavailable if the server refuses, and Unreachable if it does not answer.

    Whatever its timeout, a call fails once the server has been silent for `silence` seconds.
    A busy server is not silent: gRPC's own threads answer pings.
    """

    def __init__(self, address: str, secret: str, audience: str, silence: float = 20) -> None:
        milliseconds = int(1000 * min(silence, 3600))
        liveness = [
            ("grpc.keepalive_time_ms", milliseconds // 4),
            ("grpc.keepalive_timeout_ms", milliseconds),
            ("grpc.http2.ping_timeout_ms", milliseconds),
            ("grpc.min_reconnect_backoff_ms", milliseconds),  # gRPC's connect timeout
        ]
        self._channel = grpc.insecure_channel(address, _CLIENT_OPTIONS + liveness)
        self._metadata = ((_HEADER, token(secret, audience)),)

    def call(self, method: str, timeout: float, wait: bool = False, **arguments: Any) -> Any:
        """With `wait`, a server that is not listening yet has until the timeout to begin."""
        call = self._channel.unary_unary(f"/zc/{method}")
        with _translated():
            body = json.dumps(arguments).encode()
            return json.loads(call(body, timeout, self._metadata, wait_for_ready=wait))

    def stream(self, method: str, timeout: float, **arguments: Any) -> Iterator[bytes]:
        call = self._channel.unary_stream(f"/zc/{method}")
        responses = call(json.dumps(arguments).encode(), timeout, self._metadata)
        try:
            with _translated():
                yield from responses
        finally:
            responses.cancel()

    def close(self) -> None:
        self._channel.close()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        kind = Unavailable if error.code() in _REFUSALS else Unreachable
        raise kind(fallback.unpack(error.details() or "")) from None


class Server:
    """Serves `calls`, which return what JSON can hold, and `streams`, which yield bytes.

    Each kind has `threads` of its own, so that a call never waits behind long transfers.
    """

    def __init__(
        self,
        secret: str,
        audience: str,
        calls: Mapping[str, Callable[..., Any]],
        streams: Mapping[str, Callable[..., Iterable[bytes]]],
        threads: int,
    ) -> None:
        handlers = {f"/zc/{name}": _unary(call) for name, call in calls.items()}
        pool = ThreadPoolExecutor(threads)
        handlers |= {f"/zc/{name}": _streaming(call, pool) for name, call in streams.items()}
        authenticator = _Authenticator(token(secret, audience), handlers)
        self._server = grpc.server(
            ThreadPoolExecutor(threads), [authenticator], options=_SERVER_OPTIONS
        )

    def start(self, host: str, ports: Iterable[int]) -> int:
        """The first of the ports that was free, or 0 if none was."""
        for wanted in ports:
            with suppress(RuntimeError):
                port: int = self._server.add_insecure_port(target(host, wanted))
                self._server.start()
                return port
        return 0

    def stop(self) -> None:
        self._server.stop(None).wait()


class _Authenticator(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Looks at the headers alone, so a stranger's body is neither awaited nor parsed."""

    def __init__(self, expected: str, handlers: Mapping[str, Any]) -> None:
        self._expected, self._handlers = expected.encode(), handlers

    def service(self, details: Any) -> Any:
        shown = dict(details.invocation_metadata).get(_HEADER, "")
        if hmac.compare_digest(shown.encode(errors="replace"), self._expected):
            return self._handlers.get(details.method)
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "the application's secret is missing or wrong"
            )
        )


@contextmanager
def _refusing(context: Any) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        context.abort(grpc.StatusCode.NOT_FOUND, fallback.pack(error.reason))
    except FileNotFoundError as error:
        context.abort(grpc.StatusCode.NOT_FOUND, str(error))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a malformed request: {error!s:.200}")


def _unary(call: Callable[..., Any]) -> Any:
    def handle(body: bytes, context: Any) -> bytes:
        with _refusing(context):
            return json.dumps(call(**json.loads(body))).encode()

    return grpc.unary_unary_rpc_method_handler(handle)


def _streaming(call: Callable[..., Iterable[bytes]], pool: ThreadPoolExecutor) -> Any:
    def handle(body: bytes, context: Any) -> Iterator[bytes]:
        with _refusing(context):
            yield from call(**json.loads(body))

    handle.experimental_thread_pool = pool  # type: ignore[attr-defined]
    return grpc.unary_stream_rpc_method_handler(handle)
