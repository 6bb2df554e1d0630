"""Joins a P4Info to a loaded program, and converts matches, actions and packets between their two forms."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from p4.v1 import p4runtime_pb2 as pb

from switchsum.softswitch.compiler.layout import byte_count
from switchsum.softswitch.compiler.program import Call, KeyField, P4Table
from switchsum.softswitch.errors import Refused, invalid
from switchsum.softswitch.p4runtime.encoding import nested, scalar
from switchsum.softswitch.runtime.pipeline import Pipeline
from switchsum.softswitch.runtime.tables import Entries, Match, exactly, wildcard

Message = Any  # The generated protobuf classes carry no types.

_KINDS = {2: "exact", 3: "lpm", 4: "ternary", 5: "range", 6: "optional"}


def decode(octets: bytes, width: int, name: str) -> int:
    value = int.from_bytes(octets)
    if not octets or value >> width:
        raise invalid(
            f"{name} takes a value of {width} bits, not {'0x' + octets.hex()[:80] if octets else 'none'}"
        )
    return value


def encode(value: int) -> bytes:
    """The canonical form: as short as possible, and never empty."""
    return value.to_bytes(max(1, byte_count(value.bit_length())))


def shortest(value: int, width: int, signed: bool) -> bytes:
    """The canonical form of a value's low `width` bits: the shortest that keeps the sign."""
    value %= 1 << width
    if signed and value >> width - 1:
        value -= 1 << width
    return value.to_bytes((max(value, ~value).bit_length() + signed + 7) // 8 or 1, signed=signed)


def is_signed(register: Message) -> bool:
    return register.type_spec.bitstring.HasField("int")


class Index(dict[int, Message]):
    """P4Info objects of one kind, by id."""

    def __init__(self, kind: str, infos: Iterable[Message], known: Iterable[str]) -> None:
        super().__init__((info.preamble.id, info) for info in infos)
        self.kind = kind
        for name in {info.preamble.name for info in self.values()} - set(known):
            raise invalid(f"the P4Info has the {kind} {name}, which the program lacks: compile them together")

    def __missing__(self, key: int) -> Message:
        raise Refused("NOT_FOUND" if key else "INVALID_ARGUMENT", f"there is no {self.kind} with id {key}")

    def selected(self, key: int) -> list[Message]:
        """In a read, id 0 means all."""
        return [self[key]] if key else list(self.values())


class P4InfoIndex:
    def __init__(self, p4info: Message, pipeline: Pipeline) -> None:
        program = pipeline.program
        self.pipeline = pipeline
        self.tables = Index("table", p4info.tables, program.tables)
        self.actions = Index("action", p4info.actions, (a.preamble.name for a in p4info.actions))
        self.profiles = Index("action profile", p4info.action_profiles, program.profiles)
        self.counters = Index("counter", p4info.counters, program.counters)
        self.meters = Index("meter", p4info.meters, program.meters)
        kept = [info for info in p4info.registers if info.preamble.name in program.registers]
        self.registers = Index("register", kept, program.registers)
        self.digests = Index("digest", p4info.digests, (d.preamble.name for d in p4info.digests))
        self.types = p4info.type_info
        self.digest_senders: dict[int, Any] = {}  # Of the digests that a controller has enabled, by id.
        self.notify: Callable[[Message], None] = lambda message: None  # Tells the primary controller.
        self._actions_by_name = {info.preamble.name: info for info in p4info.actions}
        self._headers = {
            header.preamble.name: header.metadata for header in p4info.controller_packet_metadata
        }
        for info in p4info.tables:
            kinds = [
                _KINDS.get(field.match_type, "").replace("optional", "ternary") for field in info.match_fields
            ]
            if kinds != [key.kind for key in self.entries(info).table.keys]:
                raise invalid(f"the P4Info and the program differ on the keys of table {info.preamble.name}")

    def entries(self, info: Message) -> Entries:
        return self.pipeline.tables[info.preamble.name]

    def read_match(self, info: Message, fields: Iterable[Message]) -> Match:
        given = {field.field_id: field for field in fields}
        if len(given) != len(list(fields)) or given.keys() - {field.id for field in info.match_fields}:
            raise invalid(f"a match field of table {info.preamble.name} is unknown or given twice")
        pairs = zip(info.match_fields, self.entries(info).table.keys, strict=True)
        return tuple(_read_field(field, key, given.get(field.id)) for field, key in pairs)

    def encode_match(self, info: Message, match: Match) -> bytes:
        """The `match` fields of a TableEntry."""
        keys, parts = self.entries(info).table.keys, []
        for field, key, (first, second) in zip(info.match_fields, keys, match, strict=True):
            kind, body = _KINDS[field.match_type], nested(1, encode(first))
            if kind != "exact" and (first, second) == wildcard(key):
                continue
            if kind in ("range", "ternary"):
                body += nested(2, encode(second))
            elif kind == "lpm":
                body += scalar(2, second.bit_count())
            place = pb.FieldMatch.DESCRIPTOR.fields_by_name[kind].number
            parts.append(nested(2, scalar(1, field.id) + nested(place, body)))
        return b"".join(parts)

    def read_call(self, table: P4Table, action: Message) -> Call:
        if action.action_id not in self.actions:
            raise invalid(f"there is no action with id {action.action_id}")
        info = self.actions[action.action_id]
        if info.preamble.name not in table.actions:
            raise invalid(f"table {table.name} has no action {info.preamble.name}")
        given = {parameter.param_id: parameter.value for parameter in action.params}
        if len(action.params) != len(info.params) or given.keys() != {p.id for p in info.params}:
            raise invalid(f"action {info.preamble.name} takes ({', '.join(p.name for p in info.params)})")
        arguments = tuple(decode(given[p.id], p.bitwidth, p.name) for p in info.params)
        return Call(table.actions[info.preamble.name], arguments)

    def encode_call(self, field: int, call: Call) -> bytes:
        """An Action, as that field of another message."""
        info = self._actions_by_name.get(call.action.name)
        if info is None:  # A hidden action is not in the P4Info.
            return b""
        parameters = (
            nested(4, scalar(2, parameter.id) + nested(3, encode(value % (1 << parameter.bitwidth))))
            for parameter, value in zip(info.params, call.arguments, strict=False)
        )
        return nested(field, scalar(1, info.preamble.id) + b"".join(parameters))

    def frame_of(self, packet_out: Message) -> bytes:
        """A packet-out as the parser sees it: the `packet_out` header, made of its metadata, comes first."""
        given = {item.metadata_id: item.value for item in packet_out.metadata}
        header = bits = 0
        for field in self._headers.get("packet_out", ()):
            header = header << field.bitwidth | decode(given.pop(field.id, b"\0"), field.bitwidth, field.name)
            bits += field.bitwidth
        if given:
            raise invalid(f"packet_out has no metadata with id {min(given)}")
        return (header << -bits % 8).to_bytes(byte_count(bits)) + packet_out.payload

    def packet_in(self, frame: bytes) -> Message | None:
        fields = self._headers.get("packet_in", ())
        size = byte_count(sum(field.bitwidth for field in fields))
        if len(frame) < size:
            return None
        header, left, packet = int.from_bytes(frame[:size]), 8 * size, pb.PacketIn(payload=frame[size:])
        for field in fields:
            left -= field.bitwidth
            packet.metadata.add(metadata_id=field.id, value=encode((header >> left) % (1 << field.bitwidth)))
        return packet


def _read_field(info: Message, key: KeyField, field: Message | None) -> tuple[int, int]:
    kind = _KINDS[info.match_type]
    if field is None:
        if kind == "exact":
            raise invalid(f"the exact key {info.name} is missing")
        return wildcard(key)
    if field.WhichOneof("field_match_type") != kind:
        raise invalid(f"key {info.name} is matched as {kind}")
    body = getattr(field, kind)

    def part(name: str) -> int:
        return decode(getattr(body, name), info.bitwidth, info.name)

    if kind in ("exact", "optional"):
        return exactly(key, part("value"))
    if kind == "range":
        pair = part("low"), part("high")
        if pair[0] > pair[1]:
            raise invalid(f"the range of key {info.name} ends before it starts")
    else:
        pair = part("value"), key.prefix_mask(body.prefix_len) if kind == "lpm" else part("mask")
        if pair[0] & ~pair[1]:
            raise invalid(f"key {info.name} has bits set outside its mask or prefix")
    if pair == wildcard(key):
        raise invalid(f"key {info.name} matches everything, so it must be left out")
    return pair
