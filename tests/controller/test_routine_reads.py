"""What the controller reads again and again must stay cheap, and still see every change."""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from support import features
from switchsum import p4src, topologies
from switchsum.controller.daemon import process
from switchsum.controller.plan.admission import Request, place
from switchsum.controller.plan.entries import EntryUpdate, group
from switchsum.controller.plan.fabric import Fabric
from switchsum.controller.plan.tables import wanted_entries
from switchsum.controller.switches.runtime import Connection
from switchsum.controller.switches.schema import schema_of

FOUR_RACKS = topologies.load("four-racks")


def admitted(count):
    tenants = []
    for number in range(count):
        tenants.append(place(Request(f"t{number}", workers=8), FOUR_RACKS, tenants, 100, number))
    return tenants


@pytest.mark.full
def test_entries_read_back_the_same_whether_they_are_expected_or_not(switch):
    program, wanted = p4src.load(), wanted_entries(Fabric.of(FOUR_RACKS), admitted(3), {})["leaf1"]
    parsed = schema_of(program.p4info_path, program.cookie)._entry
    with (
        features.rig(switch, install=False) as rig,
        Connection("leaf1", rig.address, features.DEVICE, program, timeout_s=30) as connection,
    ):
        connection.install()
        connection.apply(wanted)
        parsed.cache_clear()
        assert connection.read_back() == wanted
        assert switch != "embedded" or not parsed.cache_info().misses

        ((name, ports),) = group(999, [1, 2]).items()
        connection.write([EntryUpdate("INSERT", name, ports)])
        connection._held = dict(wanted)  # As if another controller had written it.
        assert connection.read_back() == wanted | {name: ports}
        connection._held = None
        assert connection.read_back() == wanted | {name: ports}


def test_idle_tenants_take_turns_to_have_their_counters_read():
    tenants, meter = admitted(30), Mock(**{"poll.return_value": {"t7"}})
    plan = SimpleNamespace(policy=SimpleNamespace(follows_traffic=False), stale=False)
    poller = process._CounterPoller(Mock(tenants={t.name: t for t in tenants}, meter=meter, plan=plan))
    for _ in range(1 + process.FULL_REPORT_POLLS):
        poller.step()
    first, *later = ({tenant.name for tenant in call.args[0]} for call in meter.refresh.call_args_list)
    assert len(first) == 30 and max(map(len, later)) <= 3
    assert Counter(name for names in later for name in names) == dict.fromkeys(first, 1) | {"t7": len(later)}
