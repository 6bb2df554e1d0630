"""Writes and reads table entries, their direct counters and meters, and action profiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator

from p4.v1 import p4runtime_pb2 as pb

from switchsum.softswitch.compiler.program import Call
from switchsum.softswitch.errors import Refused, invalid
from switchsum.softswitch.p4runtime.encoding import nested, scalar
from switchsum.softswitch.p4runtime.schema import Message, P4InfoIndex
from switchsum.softswitch.runtime.pipeline import Rates
from switchsum.softswitch.runtime.tables import ActionProfile, Choices, Entry, Group, Member, Target

INSERT, MODIFY, DELETE = pb.Update.INSERT, pb.Update.MODIFY, pb.Update.DELETE
MAX_CHOICES = 4096


def check_presence(kind: int, key: int, known: Container[int], what: str) -> None:
    if kind == INSERT and key in known:
        raise Refused("ALREADY_EXISTS", f"{what} {key} already exists")
    if kind != INSERT and key not in known:
        raise Refused("NOT_FOUND", f"there is no {what} {key}")


def only_modify(kind: int, what: str) -> None:
    if kind != MODIFY:
        raise invalid(f"{what} can be modified, but not inserted or deleted")


def counter_value(data: Message) -> tuple[int, int]:
    return data.packet_count % (1 << 64), data.byte_count % (1 << 64)


def counter_data(value: tuple[int, int]) -> Message:
    return pb.CounterData(packet_count=value[0] % (1 << 63), byte_count=value[1] % (1 << 63))


def rates_of(message: Message, field: str) -> Rates | None:
    if not message.HasField(field):
        return None
    config = getattr(message, field)
    if min(config.cir, config.cburst, config.pburst) < 0 or config.pir < config.cir:
        raise invalid(
            "a meter's rates and bursts cannot be negative, nor its peak rate below the committed one"
        )
    return Rates(config.cir, config.cburst, config.pir, config.pburst)


def meter_config(rates: Rates | None) -> Message | None:
    if rates is None:
        return None
    return pb.MeterConfig(
        cir=rates.committed_rate, cburst=rates.committed_burst, pir=rates.peak_rate, pburst=rates.peak_burst
    )


def _target(schema: P4InfoIndex, info: Message, message: Message) -> Target | None:
    table, action = schema.entries(info).table, message.action
    kind = action.WhichOneof("type")
    if kind == "action":
        barred = 1 if message.is_default_action else 2  # ActionRef's TABLE_ONLY and DEFAULT_ONLY.
        if any(ref.id == action.action.action_id and ref.scope == barred for ref in info.action_refs):
            raise Refused("PERMISSION_DENIED", "the action's @tableonly or @defaultonly forbids this use")
        return schema.read_call(table, action.action)
    if kind == "action_profile_member_id":
        return Member(action.action_profile_member_id)
    if kind == "action_profile_group_id":
        return Group(action.action_profile_group_id)
    if kind == "action_profile_action_set":
        choices = action.action_profile_action_set.action_profile_actions
        _check_weights(choices)
        calls = (schema.read_call(table, choice.action) for choice in choices for _ in range(choice.weight))
        return Choices(tuple(calls))
    return None


def _check_weights(choices: Message) -> None:
    if any(choice.weight < 1 for choice in choices) or sum(choice.weight for choice in choices) > MAX_CHOICES:
        raise invalid(f"weights are at least 1, and add up to at most {MAX_CHOICES}")
    if any(choice.WhichOneof("watch_kind") and (choice.watch or choice.watch_port) for choice in choices):
        raise Refused("UNIMPLEMENTED", "the embedded switch does not implement watch ports")


def _existing(schema: P4InfoIndex, info: Message, message: Message) -> Entry:
    return schema.entries(info).find(schema.read_match(info, message.match), message.priority)


def _require(schema: P4InfoIndex, info: Message, resource: str) -> None:
    if not schema.entries(info).table.spec.get(
        {"counter": "with_counters", "meter": "direct_meters"}[resource]
    ):
        raise invalid(f"table {info.preamble.name} has no direct {resource}")


def write_table_entry(schema: P4InfoIndex, kind: int, message: Message) -> None:
    info = schema.tables[message.table_id]
    entries = schema.entries(info)
    if message.idle_timeout_ns:
        raise Refused("UNIMPLEMENTED", "the embedded switch does not implement idle timeouts")
    if message.is_default_action:
        only_modify(kind, "a default entry")
        if message.match or message.priority:
            raise invalid("a default entry has no match and no priority")
        entries.set_default(_target(schema, info, message))
        return
    if info.is_const_table:
        raise Refused("PERMISSION_DENIED", f"the entries of table {info.preamble.name} are const")
    if message.priority < 0 or bool(message.priority) != entries.table.has_priorities:
        need = "need a priority above 0" if entries.table.has_priorities else "have no priority"
        raise invalid(f"entries of table {info.preamble.name} {need}")
    if kind == DELETE:
        entries.remove(_existing(schema, info, message))
        return
    target, rates = _target(schema, info, message), rates_of(message, "meter_config")
    if target is None:
        raise invalid("the entry has no action")
    if message.HasField("counter_data"):
        _require(schema, info, "counter")
    if rates:
        _require(schema, info, "meter")
    if kind == INSERT:
        entry = entries.insert(schema.read_match(info, message.match), message.priority, target)
    else:
        entries.retarget(entry := _existing(schema, info, message), target)
    entry.metadata, entry.controller_metadata = message.metadata, message.controller_metadata
    if message.HasField("counter_data"):
        schema.pipeline.set_entry_counter(entry, counter_value(message.counter_data))
    if entries.table.spec.get("direct_meters"):
        schema.pipeline.set_entry_meter(entry, rates)


def _selected(schema: P4InfoIndex, query: Message) -> Iterator[tuple[Message, Entry, bytes]]:
    """The entries that a read asks for, each with its table's P4Info and a TableEntry that identifies it."""
    for info in schema.tables.selected(query.table_id):
        entries, table = schema.entries(info), scalar(1, info.preamble.id)
        if query.is_default_action:
            yield info, entries.default, table + pb.TableEntry(is_default_action=True).SerializeToString()
            continue
        match = schema.read_match(info, query.match) if query.match else None
        for entry in entries.entries.values():
            if match in (None, entry.match) and query.priority in (0, entry.priority):
                yield info, entry, table + schema.encode_match(info, entry.match) + scalar(4, entry.priority)


def _encode_target(schema: P4InfoIndex, target: Target | None) -> bytes:
    """A TableAction."""
    if isinstance(target, Call):
        return schema.encode_call(1, target)
    if isinstance(target, Member):
        return bytes(pb.TableAction(action_profile_member_id=target.id).SerializeToString())
    if isinstance(target, Group):
        return bytes(pb.TableAction(action_profile_group_id=target.id).SerializeToString())
    weights = Counter(target.calls if target else ())
    choices = b"".join(nested(1, schema.encode_call(1, call) + scalar(2, n)) for call, n in weights.items())
    return choices and nested(4, choices)


def read_table_entry(schema: P4InfoIndex, query: Message) -> Iterator[bytes]:
    counted, metered = query.HasField("counter_data"), query.HasField("meter_config")
    for info, entry, key in _selected(schema, query):
        action = _encode_target(schema, entry.target)
        encoded = key + (action and nested(3, action))
        if counted or metered or entry.metadata or entry.controller_metadata:
            rest = pb.TableEntry(metadata=entry.metadata, controller_metadata=entry.controller_metadata)
            if counted and schema.entries(info).table.spec.get("with_counters"):
                rest.counter_data.CopyFrom(counter_data(schema.pipeline.entry_counter(entry)))
            if metered and (config := meter_config(schema.pipeline.entry_meter(entry))):
                rest.meter_config.CopyFrom(config)
            encoded += rest.SerializeToString()
        yield encoded


def _direct(schema: P4InfoIndex, kind: int, message: Message, resource: str) -> Entry:
    only_modify(kind, f"a direct {resource}")
    info = schema.tables[message.table_entry.table_id]
    _require(schema, info, resource)
    return _existing(schema, info, message.table_entry)


def write_direct_counter(schema: P4InfoIndex, kind: int, message: Message) -> None:
    schema.pipeline.set_entry_counter(_direct(schema, kind, message, "counter"), counter_value(message.data))


def write_direct_meter(schema: P4InfoIndex, kind: int, message: Message) -> None:
    schema.pipeline.set_entry_meter(_direct(schema, kind, message, "meter"), rates_of(message, "config"))


def read_direct_counter(schema: P4InfoIndex, query: Message) -> Iterator[bytes]:
    for info, entry, key in _selected(schema, query.table_entry):
        if schema.entries(info).table.spec.get("with_counters"):
            data = counter_data(schema.pipeline.entry_counter(entry))
            yield nested(1, key) + pb.DirectCounterEntry(data=data).SerializeToString()


def read_direct_meter(schema: P4InfoIndex, query: Message) -> Iterator[bytes]:
    for info, entry, key in _selected(schema, query.table_entry):
        if schema.entries(info).table.spec.get("direct_meters"):
            config = meter_config(schema.pipeline.entry_meter(entry))
            yield nested(1, key) + pb.DirectMeterEntry(config=config).SerializeToString()


def _profile(schema: P4InfoIndex, info: Message) -> ActionProfile:
    return schema.pipeline.profiles[info.preamble.name]


def write_member(schema: P4InfoIndex, kind: int, message: Message) -> None:
    profile = _profile(schema, schema.profiles[message.action_profile_id])
    check_presence(kind, message.member_id, profile.members, "member")
    if kind == DELETE:
        profile.remove(Member(message.member_id))
    elif not profile.tables:
        raise invalid(f"no table uses {profile.name}")
    else:
        profile.set_member(message.member_id, schema.read_call(profile.tables[0].table, message.action))


def write_group(schema: P4InfoIndex, kind: int, message: Message) -> None:
    profile = _profile(schema, schema.profiles[message.action_profile_id])
    check_presence(kind, message.group_id, profile.groups, "group")
    if kind == DELETE:
        profile.remove(Group(message.group_id))
        return
    _check_weights(message.members)
    if len({member.member_id for member in message.members}) != len(message.members):
        raise Refused("ALREADY_EXISTS", "a member is listed twice")
    profile.set_group(message.group_id, tuple(m.member_id for m in message.members for _ in range(m.weight)))


def read_member(schema: P4InfoIndex, query: Message) -> Iterator[bytes]:
    for info in schema.profiles.selected(query.action_profile_id):
        for member, call in _profile(schema, info).members.items():
            if query.member_id in (0, member):
                message = pb.ActionProfileMember(action_profile_id=info.preamble.id, member_id=member)
                yield message.SerializeToString() + schema.encode_call(3, call)


def read_group(schema: P4InfoIndex, query: Message) -> Iterator[Message]:
    for info in schema.profiles.selected(query.action_profile_id):
        for group, members in _profile(schema, info).groups.items():
            if query.group_id in (0, group):
                message = pb.ActionProfileGroup(action_profile_id=info.preamble.id, group_id=group)
                for member in dict.fromkeys(members):
                    message.members.add(member_id=member, weight=members.count(member))
                yield message
