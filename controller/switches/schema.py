"""Translates plain entries to and from P4Runtime's messages, by the names in a P4Info."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import empty_pb2, text_format
from p4.config.v1 import p4info_pb2
from p4.v1 import p4runtime_pb2
from p4runtime_sh.context import Context

from switchsum.controller.errors import BadRequest
from switchsum.controller.plan.counters import Cell, Counts
from switchsum.controller.plan.entries import (
    MULTICAST,
    Action,
    Entries,
    EntryUpdate,
    Key,
    Ports,
    Value,
    action,
    key,
)
from switchsum.p4src.layout import OPTIONAL_COUNTERS


class Schema:
    """Messages are returned serialised, and cached, since protobuf may be running as pure Python.

    Serialised messages of one type merge when joined, so each part is a whole request with one element.
    """

    def __init__(self, p4info_path: Path) -> None:
        self.p4info = text_format.Parse(
            p4info_path.read_text(), p4info_pb2.P4Info(), allow_unknown_field=True
        )
        self._context = Context()
        self._context.set_p4info(self.p4info)
        self.write_part = functools.lru_cache(maxsize=8192)(self._write_part)
        self.read_part = functools.lru_cache(maxsize=8192)(self._read_part)
        self.zero_part = functools.lru_cache(maxsize=8192)(self._zero_part)
        self._entity = functools.lru_cache(maxsize=8192)(self._encode_entity)
        self._entry = functools.lru_cache(maxsize=8192)(self._parse_entry)
        self._counter = functools.lru_cache(maxsize=8192)(self._parse_counter)
        self._counter_names = {counter.preamble.id: counter.preamble.name for counter in self.p4info.counters}
        self._lacking = set(OPTIONAL_COUNTERS) - set(self._counter_names.values())

    def read_everything(self) -> bytes:
        request = p4runtime_pb2.ReadRequest()
        for table in self.p4info.tables:
            if not table.is_const_table:
                request.entities.add().table_entry.table_id = table.preamble.id
        return bytes(request.SerializeToString()) + read_groups()

    def entries(self, replies: bytes, expected: Entries) -> Entries:
        """Those in a ReadResponse. One that comes back byte for byte as it was written needs no parsing."""
        written = {self._entity(*entry): entry for entry in expected.items()}
        return dict(written.get(entity) or self._entry(entity) for entity in _fields(replies))

    def counters(self, replies: bytes) -> Counts:
        return dict(map(self._counter, _fields(replies)))

    def _encode_entity(self, name: Key, content: Action | Ports) -> bytes:
        (update,) = _fields(self.write_part(EntryUpdate("INSERT", name, content)))
        return _fields(update)[0]

    def _parse_entry(self, encoded: bytes) -> tuple[Key, Action | Ports]:
        entity = p4runtime_pb2.Entity.FromString(encoded)
        if entity.HasField("packet_replication_engine_entry"):
            group = entity.packet_replication_engine_entry.multicast_group_entry
            ports = frozenset(replica.egress_port for replica in group.replicas)
            return key(MULTICAST, group=group.multicast_group_id), ports
        entry, call = entity.table_entry, entity.table_entry.action.action
        table, declared = map(self._context.get_obj_by_id, (entry.table_id, call.action_id))
        fields = {field.id: field.name for field in table.match_fields}
        names = {parameter.id: parameter.name for parameter in declared.params}
        match = {fields[field.field_id]: _matched(field) for field in entry.match}
        values = {names[parameter.param_id]: int.from_bytes(parameter.value) for parameter in call.params}
        return key(table.preamble.name, **match), action(declared.preamble.name, **values)

    def _parse_counter(self, encoded: bytes) -> tuple[Cell, tuple[int, int]]:
        """A cell, with its packets and bytes."""
        entry = p4runtime_pb2.Entity.FromString(encoded).counter_entry
        cell = self._counter_names[entry.counter_id], entry.index.index
        return cell, (entry.data.packet_count, entry.data.byte_count)

    def packet_out(self, payload: bytes, **metadata: int) -> bytes:
        request = p4runtime_pb2.StreamMessageRequest()
        request.packet.payload = payload
        for field in self._header("packet_out").metadata:
            request.packet.metadata.add(metadata_id=field.id, value=_bytes(metadata.get(field.name, 0)))
        return bytes(request.SerializeToString())

    def packet_in_port(self, packet: Any) -> int:
        wanted = _named(self._header("packet_in").metadata, "port", "the packet_in header").id
        return next((int.from_bytes(f.value) for f in packet.metadata if f.metadata_id == wanted), 0)

    def _write_part(self, update: EntryUpdate) -> bytes:
        request = p4runtime_pb2.WriteRequest()
        entity = request.updates.add(type=p4runtime_pb2.Update.Type.Value(update.kind)).entity
        if update.key.table == MULTICAST:
            group = entity.packet_replication_engine_entry.multicast_group_entry
            group.multicast_group_id = update.key.match[0][1]
            for port in sorted(update.content) if isinstance(update.content, frozenset) else ():
                group.replicas.add(egress_port=port, instance=1)
        else:
            self._fill_key(entity.table_entry, update.key)
            if isinstance(update.content, Action):
                self._fill_action(entity.table_entry.action.action, update.content)
        return bytes(request.SerializeToString())

    def _read_part(self, cell: Cell) -> bytes:
        if cell[0] in self._lacking:
            return b""
        request = p4runtime_pb2.ReadRequest()
        self._fill_cell(request.entities.add().counter_entry, cell)
        return bytes(request.SerializeToString())

    def _zero_part(self, cell: Cell) -> bytes:
        if cell[0] in self._lacking:
            return b""
        request = p4runtime_pb2.WriteRequest()
        entry = request.updates.add(type=p4runtime_pb2.Update.MODIFY).entity.counter_entry
        self._fill_cell(entry, cell)
        entry.data.SetInParent()
        return bytes(request.SerializeToString())

    def _fill_key(self, entry: Any, name: Key) -> None:
        table = _present(self._context.get_table(name.table), f"table {name.table}")
        entry.table_id = table.preamble.id
        for field, value in name.match:
            match = entry.match.add(field_id=_named(table.match_fields, field, f"table {name.table}").id)
            if isinstance(value, tuple):
                match.lpm.value, match.lpm.prefix_len = _bytes(value[0]), value[1]
            else:
                match.exact.value = _bytes(value)
        entry.match.sort(key=lambda match: match.field_id)  # As switches list them.

    def _fill_action(self, call: Any, content: Action) -> None:
        declared = _present(self._context.get_action(content.name), f"action {content.name}")
        call.action_id = declared.preamble.id
        for name, value in content.parameters:
            call.params.add(
                param_id=_named(declared.params, name, f"action {content.name}").id, value=_bytes(value)
            )
        call.params.sort(key=lambda parameter: parameter.param_id)

    def _fill_cell(self, entry: Any, cell: Cell) -> None:
        entry.counter_id = _present(self._context.get_counter(cell[0]), f"counter {cell[0]}").preamble.id
        entry.index.SetInParent()
        entry.index.index = cell[1]

    def _header(self, name: str) -> Any:
        headers = (h for h in self.p4info.controller_packet_metadata if h.preamble.name == name)
        return _present(next(headers, None), f"{name} header")


@functools.lru_cache(maxsize=4)
def schema_of(p4info_path: Path, cookie: int) -> Schema:
    """One schema for all the switches that run a program. The cookie tells a recompiled one apart."""
    return Schema(p4info_path)


def read_groups() -> bytes:
    request = p4runtime_pb2.ReadRequest()
    request.entities.add().packet_replication_engine_entry.multicast_group_entry.SetInParent()
    return bytes(request.SerializeToString())


def _fields(encoded: bytes) -> list[bytes]:
    """The messages within one, each still encoded."""
    outer = empty_pb2.Empty.FromString(encoded)
    return [field.data for field in outer.UnknownFields() if isinstance(field.data, bytes)]


def _matched(field: Any) -> Value:
    if field.HasField("lpm"):
        return int.from_bytes(field.lpm.value), field.lpm.prefix_len
    return int.from_bytes(field.exact.value)


def _bytes(value: int) -> bytes:
    """P4Runtime's canonical form: no leading zeros, yet never empty."""
    return value.to_bytes(max(1, (value.bit_length() + 7) // 8))


def _named(fields: Iterable[Any], name: str, owner: str) -> Any:
    return _present(next((field for field in fields if field.name == name), None), f"{name} in {owner}")


def _present(found: Any, what: str) -> Any:
    if found is None:
        raise BadRequest(f"the P4 program has no {what}, which the controller needs")
    return found
