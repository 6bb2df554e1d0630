"""Placement, paths, trees and stored state: everything that needs no switch."""

import dataclasses
import sqlite3

import pytest

from switchsum import topologies
from switchsum.controller.daemon.store import StateStore
from switchsum.controller.errors import BadRequest, Refused
from switchsum.controller.plan.admission import Request, place
from switchsum.controller.plan.descriptions import describe
from switchsum.controller.plan.entries import MULTICAST, action, difference, group, key
from switchsum.controller.plan.fabric import Fabric, Health, LinkState
from switchsum.controller.plan.tables import wanted_entries
from switchsum.p4src import layout

FOUR_RACKS = topologies.load("four-racks")


def admit(tenants, name="new", capacity=100, **request):
    return place(Request(name, **request), FOUR_RACKS, tenants, capacity, len(tenants))


def cut(*links, health=Health.DOWN):
    return Fabric.of(FOUR_RACKS).with_links(dict.fromkeys(links, LinkState(health=health)))


def test_workers_are_the_least_used_and_spread_over_the_racks():
    tenants = []
    for number in range(4):
        tenants.append(admit(tenants, f"t{number}", workers=4))
        assert len({host.leaf for host in tenants[-1].ranks}) == 4
    assert len({host for tenant in tenants for host in tenant.ranks}) == 16
    assert len({tenant.server for tenant in tenants}) == 4


def test_placement_avoids_a_full_leaf_and_names_it_when_it_cannot():
    first = admit([], "first", hosts=["h1"], reserve=90)
    assert "leaf1" not in admit([first], workers=12, reserve=20).leaves
    with pytest.raises(Refused, match="leaf1 has 10 unreserved"):
        admit([first], workers=13, reserve=20)
    with pytest.raises(Refused, match="leaf1 has 10 unreserved"):
        admit([first], hosts=["h5"], server="srv1", reserve=20)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        *(
            ({"name": n, "workers": 1}, "cannot name")
            for n in ("", "../x", "a b", "-a", "a\n", "é", "x" * 65, 7)
        ),
        ({}, "either"),
        ({"workers": 1, "hosts": ["h1"]}, "either"),
        *(({"workers": n}, "from 1 to 256") for n in (0, 257, 10**30, 1.5, True, "2")),
        ({"workers": 17}, "four-racks has 16"),
        ({"hosts": []}, "from 1 to 256"),
        ({"hosts": "h1"}, "a list of names"),
        ({"hosts": ["h1", "h99"]}, "no host 'h99'"),
        ({"hosts": ["h1", "h1"]}, "listed 2 times"),
        ({"hosts": ["srv1"]}, "is a server host"),
        ({"workers": 1, "server": "h2"}, "not a server host"),
        ({"workers": 1, "reserve": -1}, "the reservation"),
        ({"workers": 1, "reserve": 1, "levels": 0}, "cannot reserve"),
        *(({"workers": 1, "weight": w}, "the weight") for w in (0, float("nan"), float("inf"))),
        ({"workers": 1, "multipath": "all"}, "expected ecmp, split, spray"),
    ],
)
def test_a_bad_request_says_what_is_wrong(request_, message):
    with pytest.raises(BadRequest, match=message):
        admit([], **request_)


def test_levels_decide_what_the_servers_leaf_waits_for():
    hosts = ["h1", "h2", "h5"]
    assert admit([], hosts=hosts).expected == {"leaf1": 0b111, "leaf2": 0b100}
    assert admit([], hosts=hosts, levels=1).expected == {"leaf1": 0b011, "leaf2": 0b100}
    assert not admit([], hosts=hosts, levels=0).claims_slots("leaf1")


def receivers(wanted, tenant, tree):
    """Follow a result through the entries as the switches would, and list the hosts that it reaches."""
    peers = {(link.b, link.b_port): link.a for link in FOUR_RACKS.links}
    peers |= {(link.a, link.a_port): link.b for link in FOUR_RACKS.uplinks}

    def follow(node, index):
        if node not in wanted:
            return [node]
        number = dict(wanted[node][key("trees", tenant=tenant.id, tree=index)].parameters)["group"]
        onward = [peers[node, port] for port in wanted[node][key(MULTICAST, group=number)]]
        return [host for peer in onward for host in follow(peer, tree if "spine" in peer else 0)]

    return sorted(follow(tenant.server.leaf, tree))


@pytest.mark.parametrize(
    ("down", "trees"),
    [
        ([], 3),
        ([("leaf2", "spine1")], 2),
        ([("leaf2", "spine1"), ("leaf3", "spine2"), ("leaf4", "spine3")], 3),  # No spine reaches them all.
    ],
)
def test_every_tree_reaches_each_rank_once_over_live_links(down, trees):
    fabric, tenant = cut(*down), admit([], workers=8, server="srv1")
    wanted = wanted_entries(fabric, [tenant], {})
    assert len(describe(fabric, tenant).result_ports) == trees
    for index, tree in enumerate(fabric.trees("leaf1", tenant.leaves)):
        assert receivers(wanted, tenant, index) == sorted(host.name for host in tenant.ranks)
        assert not {tuple(sorted(edge)) for edge in tree} & set(down)


@pytest.mark.parametrize("seed", range(3))
def test_published_ports_hash_onto_the_spine_that_they_are_listed_under(seed):
    fabric = dataclasses.replace(cut(("leaf2", "spine2")), hash_seed=seed)
    tenant = admit([], workers=4)
    job, wanted = describe(fabric, tenant), wanted_entries(fabric, [tenant], {})
    assert len(job.routes) == 12
    for route in job.routes:
        address = int.from_bytes(bytes(map(int, FOUR_RACKS.rack(route.target)[0].address.split("."))))
        spread = dict(wanted[route.source][key("routes", address=(address, 32))].parameters)
        assert len(route.paths) == (2 if "leaf2" in (route.source, route.target) else 3)
        for path in route.paths:
            flows = [(layout.PROTOCOL_TCP, port, job.flow_port) for port in set(path.flow_ports)]
            assert len(flows) == 4
            for flow in [*flows, (layout.PROTOCOL_UDP, path.gradient_port, job.server_port)]:
                index = layout.path_index(spread["salt"], *flow, spread["paths"])
                output = wanted[route.source][key("paths", group=spread["group"], index=index)]
                assert output == action("output", port=FOUR_RACKS.link(route.source, path.spine).a_port)


def test_a_cut_off_leaf_has_no_path_unless_its_spine_may_be_restarting():
    fabric = cut(*(("leaf2", f"spine{n}") for n in (1, 2, 3)))
    assert describe(fabric, admit([], workers=2)).route("leaf1", "leaf2").paths == ()
    fabric = fabric.with_links({("leaf2", "spine3"): LinkState(health=Health.ABSENT)})
    assert fabric.spines_between("leaf1", "leaf2") == ("spine3",)
    assert cut(("leaf2", "spine3"), health=Health.ABSENT).spines_between("leaf1", "leaf2") == (
        "spine1",
        "spine2",
    )


@pytest.mark.parametrize(
    ("mbit", "byte_ps", "mark_bytes"), [(0, 0, 0), (25, 320_000, 54_084), (200, 40_000, 225_000)]
)
def test_marking_starts_at_six_frames_or_nine_milliseconds(mbit, byte_ps, mark_bytes):
    entry = wanted_entries(Fabric.of(FOUR_RACKS, link_mbit=mbit), [], {})["spine1"][key("departures", port=1)]
    assert entry == action(
        "to_switch", byte_ps=byte_ps, mark_bytes=mark_bytes, limit_bytes=512 * 1024 if mbit else 0
    )


def test_a_group_is_written_before_its_user_and_deleted_after():
    entries = group(5, [1]) | {key("trees", tenant=1, tree=0): action("replicate", group=5)}
    assert [update.key.table for update in difference({}, entries)] == [MULTICAST, "trees"]
    assert [update.key.table for update in difference(entries, {})] == ["trees", MULTICAST]
    assert difference(entries, entries) == []


def test_the_store_returns_what_it_was_given_in_order(tmp_path):
    first = admit([], "z", workers=3, reserve=5, weight=2.5, multipath="spray", levels=1)
    second = admit([first], "a", hosts=["h9", "h1"])
    store = StateStore(tmp_path / "state")
    store.add(first)
    store.add(second)
    store.note_link(("leaf1", "spine1"), mbit=10, delay_us=5, mark_kb=0)
    store.note_link(("leaf1", "spine1"), health=Health.DOWN)
    store.close()

    store = StateStore(tmp_path / "state")
    assert list(store.tenants(FOUR_RACKS).values()) == [first, second]
    assert store.last_id() == 2
    assert store.noted_links(Fabric.of(FOUR_RACKS, loss=1)) == {
        ("leaf1", "spine1"): LinkState(10, 1, Health.DOWN, delay_us=5, mark_kb=0)
    }
    with pytest.raises(BadRequest, match=r"the tenant z .* no longer fits"):
        store.tenants(topologies.load("one-rack"))
    store.close()


def test_a_foreign_store_is_refused_and_left_alone(tmp_path):
    newer, damaged = tmp_path / "newer", tmp_path / "damaged"
    sqlite3.connect(newer).execute("PRAGMA user_version = 4").connection.close()
    damaged.write_text("not a database" * 20)
    for path, message in ((newer, "format version 4"), (damaged, "not a database")):
        before = path.read_bytes()
        with pytest.raises(BadRequest, match=message):
            StateStore(path)
        assert path.read_bytes() == before


@pytest.mark.parametrize(("hosts", "slowest"), [(["h1", "h2"], 200), (["h1", "h5"], 5)])
def test_a_description_names_the_slowest_link_that_sums_cross(hosts, slowest):
    fabric = Fabric.of(FOUR_RACKS, link_mbit=200, uplink_mbit=5)
    assert describe(fabric, admit([], hosts=hosts)).slowest_mbit == slowest


def test_a_description_gives_the_mtu():
    fabric = Fabric.of(dataclasses.replace(FOUR_RACKS, mtu=4000))
    assert describe(fabric, admit([], workers=2)).mtu == 4000
