"""Applies one update or answers one query, for every kind of entity."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from p4.v1 import p4runtime_pb2 as pb

from switchsum.softswitch.errors import Refused, invalid
from switchsum.softswitch.p4runtime import table_entries as tables
from switchsum.softswitch.p4runtime.digests import read_digest, write_digest
from switchsum.softswitch.p4runtime.encoding import nested, scalar
from switchsum.softswitch.p4runtime.schema import Message, P4InfoIndex, is_signed, shortest
from switchsum.softswitch.p4runtime.table_entries import (
    DELETE,
    INSERT,
    MODIFY,
    check_presence,
    meter_config,
    only_modify,
    rates_of,
)

MAX_REGISTER_CELLS = 1 << 16  # In one query, during which the controller's requests wait.


def _range(message: Message) -> tuple[int, int | None]:
    """The first index and the count; without an index, the whole array."""
    return (message.index.index, 1) if message.HasField("index") else (0, None)


def _write_counter(schema: P4InfoIndex, kind: int, message: Message) -> None:
    only_modify(kind, "a counter")
    name = schema.counters[message.counter_id].preamble.name
    schema.pipeline.set_counters(name, tables.counter_value(message.data), *_range(message))


def _read_counter(schema: P4InfoIndex, query: Message) -> Iterator[bytes]:
    first, count = _range(query)
    for info in schema.counters.selected(query.counter_id):
        counter_id = scalar(1, info.preamble.id)
        with_bytes, with_packets = info.spec.unit != info.spec.PACKETS, info.spec.unit != info.spec.BYTES
        for index, (packets, octets) in enumerate(
            schema.pipeline.counters(info.preamble.name, first, count), first
        ):
            data = scalar(1, octets * with_bytes) + scalar(2, packets * with_packets)
            yield counter_id + nested(2, scalar(1, index)) + nested(3, data)


def _write_meter(schema: P4InfoIndex, kind: int, message: Message) -> None:
    only_modify(kind, "a meter")
    name = schema.meters[message.meter_id].preamble.name
    schema.pipeline.set_meters(name, rates_of(message, "config"), *_range(message))


def _read_meter(schema: P4InfoIndex, query: Message) -> Iterator[Message]:
    for info in schema.meters.selected(query.meter_id):
        for index in [query.index.index] if query.HasField("index") else range(info.size):
            config = meter_config(schema.pipeline.meter(info.preamble.name, index))
            yield pb.MeterEntry(meter_id=info.preamble.id, index=pb.Index(index=index), config=config)


def _write_register(schema: P4InfoIndex, kind: int, message: Message) -> None:
    raise Refused("UNIMPLEMENTED", "registers can be read, but only the program writes them")


def _read_register(schema: P4InfoIndex, query: Message) -> Iterator[bytes]:
    infos, whole = schema.registers.selected(query.register_id), not query.HasField("index")
    if whole and (cells := sum(info.size for info in infos)) > MAX_REGISTER_CELLS:
        problem = f"a query reads at most {MAX_REGISTER_CELLS} register cells, not {cells}: give indices"
        raise Refused("RESOURCE_EXHAUSTED", problem)
    for info in infos:
        name, signed = info.preamble.name, is_signed(info)
        width = schema.pipeline.program.registers[name].width
        for index in range(info.size) if whole else [query.index.index]:
            data = nested(1, shortest(schema.pipeline.register(name, index), width, signed))
            yield scalar(1, info.preamble.id) + nested(2, scalar(1, index)) + nested(3, data)


def _replica(message: Message) -> tuple[int, int]:
    """Newer clients give the port as bytes."""
    return message.egress_port or int.from_bytes(message.port), message.instance


def _write_replication(schema: P4InfoIndex, kind: int, message: Message) -> None:
    pipeline, which = schema.pipeline, message.WhichOneof("type")
    if which is None:
        raise invalid("the entry is neither a multicast group nor a clone session")
    body = getattr(message, which)
    replicas = None if kind == DELETE else list(map(_replica, body.replicas))
    if which == "multicast_group_entry":
        check_presence(kind, body.multicast_group_id, pipeline.multicast_groups, "multicast group")
        pipeline.set_multicast_group(body.multicast_group_id, replicas)
        return
    if not body.session_id:
        raise invalid("clone sessions start at 1")
    if kind != DELETE and (body.class_of_service or body.packet_length_bytes):
        raise Refused("UNIMPLEMENTED", "clone sessions have no class of service and do not truncate")
    check_presence(kind, body.session_id, pipeline.clone_sessions, "clone session")
    pipeline.set_clone_session(body.session_id, replicas)


def _read_replication(schema: P4InfoIndex, query: Message) -> Iterator[bytes]:
    kinds = [
        ("multicast_group_entry", "multicast_group_id", schema.pipeline.multicast_groups),
        ("clone_session_entry", "session_id", schema.pipeline.clone_sessions),
    ]
    for field, (kind, id_field, known) in enumerate(kinds, 1):
        if query.WhichOneof("type") not in (None, kind):
            continue
        wanted = getattr(getattr(query, kind), id_field)
        if wanted:
            check_presence(MODIFY, wanted, known, kind.removesuffix("_entry").replace("_", " "))
        for key in [wanted] if wanted else known:
            replicas = (nested(2, scalar(1, port) + scalar(2, instance)) for port, instance in known[key])
            yield nested(field, scalar(1, key) + b"".join(replicas))


_Writer = Callable[[P4InfoIndex, int, Message], None]
_Reader = Callable[[P4InfoIndex, Message], Iterator[Message]]
_HANDLERS: dict[str, tuple[_Writer, _Reader]] = {
    "table_entry": (tables.write_table_entry, tables.read_table_entry),
    "action_profile_member": (tables.write_member, tables.read_member),
    "action_profile_group": (tables.write_group, tables.read_group),
    "direct_counter_entry": (tables.write_direct_counter, tables.read_direct_counter),
    "direct_meter_entry": (tables.write_direct_meter, tables.read_direct_meter),
    "counter_entry": (_write_counter, _read_counter),
    "meter_entry": (_write_meter, _read_meter),
    "register_entry": (_write_register, _read_register),
    "digest_entry": (write_digest, read_digest),
    "packet_replication_engine_entry": (_write_replication, _read_replication),
}


def _kind(entity: Message) -> str:
    kind = entity.WhichOneof("entity")
    if kind is None:
        raise invalid("the entity is empty")
    if kind not in _HANDLERS:
        raise Refused("UNIMPLEMENTED", f"the embedded switch does not implement {kind}")
    return kind


def write(schema: P4InfoIndex, update: Message) -> None:
    """Apply a p4.v1.Update, or raise Refused and change nothing."""
    kind = _kind(update.entity)
    if update.type not in (INSERT, MODIFY, DELETE):
        raise invalid("the update has no type")
    _HANDLERS[kind][0](schema, update.type, getattr(update.entity, kind))


def read(schema: P4InfoIndex, query: Message) -> Iterator[bytes]:
    """Each entity that a p4.v1.Entity selects, as an encoded ReadResponse. Any run of them is one too."""
    kind = _kind(query)
    field = pb.Entity.DESCRIPTOR.fields_by_name[kind].number
    for found in _HANDLERS[kind][1](schema, getattr(query, kind)):
        yield nested(1, nested(field, found if isinstance(found, bytes) else found.SerializeToString()))
