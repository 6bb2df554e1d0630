"""One P4Runtime connection to one switch, with a deadline on every call.

    with Connection("leaf1", "127.0.0.1:9559", device_id=1, program=p4src.load()) as switch:
        switch.install()
        switch.apply({key("arrivals", port=1): action("attach", role=1, loss_ppm=0)})
        packets, _ = switch.counters([("received", 1)])["received", 1]

p4runtime-shell supplies the messages and the P4Info look-up. Its client is not used: it sets no deadline
or cookie, exits the process when nothing listens, and loops for ever on a batch that failed only in part.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import grpc
from google.rpc import code_pb2, status_pb2
from p4.v1 import p4runtime_pb2, p4runtime_pb2_grpc

from switchsum.controller.errors import SwitchError
from switchsum.controller.plan.counters import Cell
from switchsum.controller.plan.entries import Entries, EntryUpdate, difference
from switchsum.controller.switches.schema import read_groups, schema_of
from switchsum.p4src import Program

CALL_TIMEOUT_S = 5.0
INSTALL_TIMEOUT_S = 180.0  # The embedded switch may have to compile the program.
ELECTION_ID = (1 << 16, 0)  # High and low. Above p4runtime-shell's default, so a shell cannot unseat us.
BATCH_UPDATES = 500

_SERVICE = "/p4.v1.P4Runtime/"
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel would inherit the last one's back-off.
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.max_metadata_size", 1 << 20),  # A failed batch reports on each of its updates.
    ("SingleThreadedUnaryStream", 1),  # Or each read of counters would start a thread.
)
# A switch that loses power or its cable closes nothing, so an idle connection is probed. Which of the two
# timeouts applies depends on gRPC's version.
_KEEPALIVE_OPTIONS = ("grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms")
_BMV2_WRONG_DEVICE = "Error when trying to assign device"  # It grants any device id until a program comes.

log = logging.getLogger(__name__)


class Rejected(SwitchError):
    """The switch answered, and refused an update. It may have applied others of the batch."""


class Connection:
    """Becomes the switch's primary controller, or raises SwitchError. It does not connect again."""

    def __init__(
        self,
        name: str,
        address: str,
        device_id: int,
        program: Program,
        election_id: tuple[int, int] = ELECTION_ID,
        *,
        on_packet: Callable[[int, bytes], None] | None = None,
        on_close: Callable[[], None] = lambda: None,
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> None:
        self.name, self.address = name, address
        self.closed = threading.Event()  # Also set when the switch goes away.
        self._device_id, self._program, self._timeout_s = device_id, program, timeout_s
        self._election = p4runtime_pb2.Uint128(high=election_id[0], low=election_id[1])
        self._schema = schema_of(program.p4info_path, program.cookie)
        self._on_packet, self._on_close = on_packet, on_close
        self._held: Entries | None = None
        self._heard = True
        self._ping: Any = None
        self._cookie_request = p4runtime_pb2.GetForwardingPipelineConfigRequest(
            device_id=device_id, response_type="COOKIE_ONLY"
        )
        self._write_head = p4runtime_pb2.WriteRequest(
            device_id=device_id, election_id=self._election
        ).SerializeToString()
        self._read_head = p4runtime_pb2.ReadRequest(device_id=device_id).SerializeToString()
        # Probes and the counters of idle tenants are the same bytes every time.
        self._packet_out = functools.lru_cache(maxsize=64)(self._schema.packet_out)
        self._stream_message = functools.lru_cache(maxsize=512)(
            p4runtime_pb2.StreamMessageResponse.FromString
        )
        self._counters = functools.lru_cache(maxsize=8)(self._schema.counters)

        keepalives = [(name, round(1000 * timeout_s)) for name in _KEEPALIVE_OPTIONS]
        self._channel = grpc.insecure_channel(address, [*_CHANNEL_OPTIONS, *keepalives])
        self._stub = p4runtime_pb2_grpc.P4RuntimeStub(self._channel)
        self._write = self._channel.unary_unary(_SERVICE + "Write")
        self._read = self._channel.unary_stream(_SERVICE + "Read")
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._arbitrate()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.closed.set()
        self._on_close()
        self._outgoing.put(None)
        self._channel.close()

    def install(self) -> bool:
        """Load the program unless the switch already runs it, and say whether it was loaded."""
        cookie = self._cookie()
        if cookie == self._program.cookie:
            return False
        if cookie is not None:
            # BMv2 would keep the old groups forwarding, and no longer show them.
            groups = self._schema.entries(self._replies(read_groups()), {})
            self.write([EntryUpdate("DELETE", group, None) for group in groups])
        request = p4runtime_pb2.SetForwardingPipelineConfigRequest(
            device_id=self._device_id, election_id=self._election, action="VERIFY_AND_COMMIT"
        )
        request.config.p4info.CopyFrom(self._schema.p4info)
        request.config.p4_device_config = self._program.json_path.read_bytes()
        request.config.cookie.cookie = self._program.cookie
        with self._errors("load the program"):
            self._stub.SetForwardingPipelineConfig(request, timeout=INSTALL_TIMEOUT_S)
        self._held = {}
        return True

    def read_back(self) -> Entries:
        """What the switch really holds. The next `apply` starts from this."""
        self._held = self._schema.entries(self._replies(self._schema.read_everything()), self._held or {})
        return dict(self._held)

    def apply(self, wanted: Entries, zero: Sequence[Cell] = ()) -> int:
        """Zero some counters, then make the switch hold exactly `wanted`. Returns the entries written."""
        updates = difference(self.read_back() if self._held is None else self._held, wanted)
        self.write(updates, zero)
        self._held = dict(wanted)
        return len(updates)

    def write(self, updates: Sequence[EntryUpdate], zero: Sequence[Cell] = ()) -> None:
        zero = list(filter(self._schema.zero_part, zero))
        parts = [*map(self._schema.zero_part, zero), *map(self._schema.write_part, updates)]
        subjects: list[Cell | EntryUpdate] = [*zero, *updates]
        for start in range(0, len(parts), BATCH_UPDATES):
            self._held = None  # A batch is not atomic, so after a failure only the switch knows.
            with self._errors("write", subjects[start:]):
                request = self._write_head + b"".join(parts[start : start + BATCH_UPDATES])
                self._write(request, timeout=self._timeout_s)

    def counters(self, cells: Iterable[Cell], timeout_s: float | None = None) -> dict[Cell, tuple[int, int]]:
        """Packets and bytes for each (counter, index). An optional counter that is absent is left out."""
        request = b"".join(map(self._schema.read_part, cells))
        return dict(self._counters(self._replies(request, timeout_s))) if request else {}

    def send(self, frame: bytes, *, port: int = 0, group: int = 0) -> None:
        """Send a frame out of a port, or to a multicast group."""
        self._outgoing.put(self._packet_out(frame, port=port, group=group))

    def answered(self) -> bool:
        """Whether the switch has said anything since the last call. If not, asks it, and never waits."""
        heard, self._heard = self._heard, False
        if not heard and (self._ping is None or self._ping.done()):
            with self._errors("answer"):
                ask = self._stub.GetForwardingPipelineConfig
                self._ping = ask.future(self._cookie_request, timeout=self._timeout_s)
            self._ping.add_done_callback(self._pong)
        return heard

    def _pong(self, ping: Any) -> None:
        if ping.code() == grpc.StatusCode.OK:
            self._heard = True

    def _arbitrate(self) -> None:
        request = p4runtime_pb2.StreamMessageRequest(
            arbitration={"device_id": self._device_id, "election_id": self._election}
        )
        self._outgoing.put(request.SerializeToString())
        stream = self._channel.stream_stream(_SERVICE + "StreamChannel")(iter(self._outgoing.get, None))
        verdicts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(stream, verdicts), daemon=True).start()
        try:
            problem = verdicts.get(timeout=self._timeout_s)
        except queue.Empty:
            problem = f"it did not answer within {self._timeout_s:g} s"
        if problem:
            self.close()
            raise SwitchError(f"cannot reach {self.name} at {self.address}: {problem}")

    def _listen(self, stream: Iterator[bytes], verdicts: queue.SimpleQueue[str | None]) -> None:
        problem = "it closed the connection"
        try:
            for message in map(self._stream_message, stream):
                self._heard = True
                if message.HasField("arbitration"):
                    if message.arbitration.status.code != code_pb2.OK:
                        problem = (
                            f"another controller is its primary; {_takeover(message.arbitration.election_id)}"
                        )
                        break
                    verdicts.put(None)
                elif message.HasField("packet") and self._on_packet:
                    self._on_packet(self._schema.packet_in_port(message.packet), message.packet.payload)
        except grpc.RpcError as error:
            held = f"another controller seems to hold it ({error.details()}); {_takeover(self._election)}"
            problem = {
                grpc.StatusCode.INVALID_ARGUMENT: held,
                grpc.StatusCode.NOT_FOUND: self._wrong_device(error),
            }.get(error.code(), _reason(error))
        except Exception as error:
            problem = f"its message could not be handled: {error!r}"
            log.exception("dropping the connection to %s", self.name)
        finally:
            verdicts.put(problem)
            self.closed.set()
            self._on_close()

    def _cookie(self) -> int | None:
        """None when the switch has no program."""
        ask = functools.partial(self._stub.GetForwardingPipelineConfig, timeout=self._timeout_s)
        with self._errors("report its program"):
            try:
                config = ask(self._cookie_request).config
                if not config.HasField("cookie"):  # After a failed load, BMv2 answers with an empty config.
                    whole = p4runtime_pb2.GetForwardingPipelineConfigRequest(
                        device_id=self._device_id, response_type="P4INFO_AND_COOKIE"
                    )
                    return 0 if ask(whole).config.HasField("p4info") else None
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    return None
                raise
        return int(config.cookie.cookie)

    def _wrong_device(self, error: Any) -> str:
        return (
            f"it has no device {self._device_id} ({error.details()}); "
            "the topology's device_id must be the switch's --device-id"
        )

    def _replies(self, request: bytes, timeout_s: float | None = None) -> bytes:
        with self._errors("answer a read"):
            replies = b"".join(self._read(self._read_head + request, timeout=timeout_s or self._timeout_s))
        self._heard = True
        return replies

    @contextlib.contextmanager
    def _errors(self, task: str, subjects: Sequence[Cell | EntryUpdate] = ()) -> Iterator[None]:
        failed = f"{self.name} at {self.address} did not {task}"
        try:
            yield
        except grpc.RpcError as error:
            if subjects and error.code() == grpc.StatusCode.UNKNOWN:
                raise Rejected(f"{self.name} rejected {_rejections(error, subjects)}") from None
            reason = self._wrong_device(error) if error.details() == _BMV2_WRONG_DEVICE else _reason(error)
            raise SwitchError(f"{failed}: {reason}") from None
        except ValueError:
            if self.closed.is_set():  # This is how gRPC reports a channel that another thread closed.
                raise SwitchError(f"{failed}: the connection is closed") from None
            raise


def _takeover(primary: Any) -> str:
    high, low = divmod((primary.high << 64) + primary.low + 1, 1 << 64)
    return f"if that one is dead, take over with --election-id {high},{low}"


def _reason(error: Any) -> str:
    details = error.details() or error.code().name
    return "nothing listens there" if "Connection refused" in details else str(details)


def _rejections(error: Any, subjects: Sequence[Cell | EntryUpdate]) -> str:
    """A failed batch comes with one verdict for each of its updates."""
    status = status_pb2.Status.FromString(dict(error.trailing_metadata()).get("grpc-status-details-bin", b""))
    verdicts = (p4runtime_pb2.Error.FromString(detail.value) for detail in status.details)
    failures = [
        pair for pair in zip(subjects, verdicts, strict=False) if pair[1].canonical_code != code_pb2.OK
    ]
    if not failures:
        return f"a write: {_reason(error)}"
    (subject, first), *others = failures
    if isinstance(subject, EntryUpdate):
        what = f"{subject.kind} of {dict(subject.key.match)} in {subject.key.table}"
    else:
        what = f"the zeroing of counter {subject[0]}"
    reason = first.message or code_pb2.Code.Name(first.canonical_code)
    return f"{what}: {reason}" + (f" (and {len(others)} more updates)" if others else "")
