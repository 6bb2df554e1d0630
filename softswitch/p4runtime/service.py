"""The P4Runtime gRPC service."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
from google.protobuf.message import DecodeError
from google.rpc import code_pb2, status_pb2
from p4.v1 import p4runtime_pb2 as pb

from switchsum.softswitch.compiler.program import MAX_JSON_BYTES
from switchsum.softswitch.errors import BuildError, ProgramError, Refused, SwitchError, invalid
from switchsum.softswitch.p4runtime import entities
from switchsum.softswitch.p4runtime.arbitration import Arbiter, Stream, election_number
from switchsum.softswitch.p4runtime.schema import Message, P4InfoIndex
from switchsum.softswitch.runtime.pipeline import Pipeline
from switchsum.softswitch.runtime.ports import Ports

log = logging.getLogger(__name__)

API_VERSION = "1.3.0"
MAX_CALLS = 64
ENTITIES_A_RESPONSE = 2000
CACHED_MESSAGES, CACHED_BYTES = 512, 4096
WRAPPER_TAGS = (b"\x08", b"\x12", b"\x1a")  # No JSON starts with one of these.
Config = pb.SetForwardingPipelineConfigRequest


@contextmanager
def _reporting(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except (Refused, ProgramError, BuildError) as error:
        other = "INTERNAL" if isinstance(error, BuildError) else "INVALID_ARGUMENT"
        log.warning("refused a request: %s", error)
        context.abort(grpc.StatusCode[error.code if isinstance(error, Refused) else other], str(error))


class P4RuntimeService:
    def __init__(self, device_id: int, ports: Ports, load: Callable[[bytes], Pipeline]) -> None:
        self._device_id, self._ports, self._load = device_id, ports, load
        self._arbiter = Arbiter(device_id)
        self._lock = threading.Lock()  # Requests take turns; packets do not wait for them.
        self._schema: P4InfoIndex | None = None
        self._config: Message | None = None
        self._uncommitted = False
        self._packet_in_of: Callable[[bytes], bytes | None] = lambda frame: None
        ports.on_cpu_frame = self._packet_in

    def serve(self, address: str) -> grpc.Server:
        def unary(method: Callable[..., Message], request: Message) -> grpc.RpcMethodHandler:
            return grpc.unary_unary_rpc_method_handler(method, request.FromString, _serialize)

        handlers = {
            "Write": unary(self._write, pb.WriteRequest),
            "Read": grpc.unary_stream_rpc_method_handler(self._read, _cached(pb.ReadRequest.FromString)),
            "SetForwardingPipelineConfig": unary(self._set_config, Config),
            "GetForwardingPipelineConfig": unary(self._get_config, pb.GetForwardingPipelineConfigRequest),
            "Capabilities": unary(self._capabilities, pb.CapabilitiesRequest),
            "StreamChannel": grpc.stream_stream_rpc_method_handler(
                self._stream, _cached(pb.StreamMessageRequest.FromString), _serialize
            ),
        }
        server = grpc.server(
            ThreadPoolExecutor(MAX_CALLS),
            [grpc.method_handlers_generic_handler("p4.v1.P4Runtime", handlers)],
            options=[
                ("grpc.so_reuseport", 0),  # Or two switches would share one address in silence.
                ("grpc.max_receive_message_length", 2 * MAX_JSON_BYTES),
                (
                    "grpc.http2.max_ping_strikes",
                    0,
                ),  # A controller's keepalives go on while its program compiles.
            ],
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            raise SwitchError(f"cannot listen on {address}: it is in use, or is not HOST:PORT here") from None
        server.start()
        return server

    def _check_device(self, device_id: int) -> None:
        if device_id != self._device_id:
            raise Refused("NOT_FOUND", f"this is device {self._device_id}, not {device_id}")

    def _configured(self) -> P4InfoIndex:
        if self._schema is None:
            raise Refused("FAILED_PRECONDITION", "No forwarding pipeline config set for this device")
        return self._schema

    def _capabilities(self, request: Message, context: grpc.ServicerContext) -> Message:
        return pb.CapabilitiesResponse(p4runtime_api_version=API_VERSION)

    def _write(self, request: Message, context: grpc.ServicerContext) -> Message:
        """As on BMv2, a batch is not atomic: each update succeeds or fails alone."""
        errors: dict[int, Refused] = {}
        with _reporting(context), self._lock:
            self._check_device(request.device_id)
            self._arbiter.require_primary(request.election_id)
            schema = self._configured()
            if request.atomicity != request.CONTINUE_ON_ERROR:
                raise Refused("UNIMPLEMENTED", "batches are not atomic: use CONTINUE_ON_ERROR")
            for position, update in enumerate(request.updates):
                try:
                    entities.write(schema, update)
                except Refused as error:
                    errors[position] = error
        log.info("write of %d updates, %d refused", len(request.updates), len(errors))
        if errors:
            status = status_pb2.Status(code=code_pb2.UNKNOWN, message="Error(s) during Write")
            for problem in map(errors.get, range(len(request.updates))):
                detail = pb.Error()
                if problem:
                    detail.canonical_code, detail.message = code_pb2.Code.Value(problem.code), str(problem)
                status.details.add().Pack(detail)
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode.UNKNOWN, status.message)
        return pb.WriteResponse()

    def _read(self, request: Message, context: grpc.ServicerContext) -> Iterator[bytes]:
        with _reporting(context), self._lock:
            self._check_device(request.device_id)
            schema = self._configured()
            found = [entity for query in request.entities for entity in entities.read(schema, query)]
        for start in range(0, len(found) or 1, ENTITIES_A_RESPONSE):
            yield b"".join(found[start : start + ENTITIES_A_RESPONSE])

    def _set_config(self, request: Message, context: grpc.ServicerContext) -> Message:
        with _reporting(context), self._lock:
            self._check_device(request.device_id)
            self._arbiter.require_primary(request.election_id)
            if request.action in (Config.VERIFY, Config.VERIFY_AND_SAVE, Config.VERIFY_AND_COMMIT):
                schema = P4InfoIndex(request.config.p4info, self._load(_json_in(request.config)))
                if request.action != Config.VERIFY:
                    for sender in self._schema.digest_senders.values() if self._schema else ():
                        sender.close()
                    schema.notify = self._notify
                    self._schema, self._config, self._uncommitted = schema, request.config, True
                    self._packet_in_of = _cached(functools.partial(_packet_in_message, schema))
            elif request.action != Config.COMMIT:
                raise Refused(
                    "UNIMPLEMENTED", "the action is VERIFY, VERIFY_AND_SAVE, VERIFY_AND_COMMIT or COMMIT"
                )
            if request.action in (Config.VERIFY_AND_COMMIT, Config.COMMIT):
                if not self._uncommitted:
                    raise Refused("FAILED_PRECONDITION", "there is no saved program to commit")
                self._ports.attach(self._configured().pipeline)
                self._uncommitted = False
                log.info("running a new program")
        return pb.SetForwardingPipelineConfigResponse()

    def _get_config(self, request: Message, context: grpc.ServicerContext) -> Message:
        response = pb.GetForwardingPipelineConfigResponse()
        with _reporting(context):
            self._check_device(request.device_id)
            self._configured()
        if (config := self._config) is not None:
            if config.HasField("cookie"):
                response.config.cookie.CopyFrom(config.cookie)
            if request.response_type in (request.ALL, request.P4INFO_AND_COOKIE):
                response.config.p4info.CopyFrom(config.p4info)
            if request.response_type in (request.ALL, request.DEVICE_CONFIG_AND_COOKIE):
                response.config.p4_device_config = config.p4_device_config
        return response

    def _stream(self, requests: Iterator[Message], context: grpc.ServicerContext) -> Iterator[Message]:
        stream = Stream()
        threading.Thread(target=self._listen, args=(stream, requests), daemon=True).start()
        with _reporting(context):
            for message in iter(stream.outbox.get, None):
                if isinstance(message, Refused):
                    raise message
                yield message

    def _listen(self, stream: Stream, requests: Iterator[Message]) -> None:
        try:
            with suppress(grpc.RpcError):  # The controller went away.
                for request in requests:
                    self._on_message(stream, request)
        except Refused as error:
            stream.outbox.put(error)
        finally:
            self._arbiter.leave(stream)
            stream.outbox.put(None)

    def _on_message(self, stream: Stream, request: Message) -> None:
        if request.HasField("arbitration"):
            self._check_device(request.arbitration.device_id)
            if request.arbitration.role.ByteSize():
                raise invalid("only the default role exists")
            self._arbiter.bid(stream, election_number(request.arbitration.election_id))
        elif request.HasField("digest_ack") and stream is self._arbiter.primary:
            if self._schema and (sender := self._schema.digest_senders.get(request.digest_ack.digest_id)):
                sender.acknowledge(request.digest_ack.list_id)
        elif request.HasField("packet") and stream is self._arbiter.primary:
            try:
                self._ports.inject(self._configured().frame_of(request.packet))
            except Refused as error:
                log.info("dropped a packet-out: %s", error)
                report = pb.StreamError(canonical_code=code_pb2.Code.Value(error.code), message=str(error))
                report.packet_out.SetInParent()
                stream.offer(pb.StreamMessageResponse(error=report))

    def _packet_in(self, frame: bytes) -> None:
        if message := self._packet_in_of(frame):
            self._notify(message)

    def _notify(self, message: Message) -> None:
        if primary := self._arbiter.primary:
            primary.offer(message)


def _cached(convert: Callable[[bytes], Message]) -> Callable[[bytes], Message]:
    """Probes and polls are the same bytes each time, and protobuf in pure Python is slow."""
    cached = functools.lru_cache(CACHED_MESSAGES)(convert)
    return lambda data: (cached if len(data) <= CACHED_BYTES else convert)(data)


def _packet_in_message(schema: P4InfoIndex, frame: bytes) -> bytes | None:
    packet = schema.packet_in(frame)
    return None if packet is None else _serialize(pb.StreamMessageResponse(packet=packet))


def _json_in(config: Message) -> bytes:
    """Older controllers wrap the JSON in PI's P4DeviceConfig, which P4Runtime's own package leaves out.

    The JSON is its field 3, where an action's parameter has its value.
    """
    if config.p4_device_config.startswith(WRAPPER_TAGS):
        with suppress(DecodeError):
            return pb.Action.Param.FromString(config.p4_device_config).value
    return config.p4_device_config


def _serialize(message: Message) -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()
