"""Routes and trees on fabrics that are not leaf-spine, followed through the entries as a switch would."""

import dataclasses
import ipaddress
import itertools
import random
from collections import Counter

import pytest

from support.graphs import LINE, TRIANGLE, graph, random_graph
from switchsum.controller.plan.admission import Request, place
from switchsum.controller.plan.descriptions import describe
from switchsum.controller.plan.entries import MULTICAST, key
from switchsum.controller.plan.fabric import Fabric, Health, LinkState
from switchsum.controller.plan.fallback import multipath_for
from switchsum.controller.plan.link_state import LossVerdict
from switchsum.controller.plan.tables import wanted_entries
from switchsum.p4src import layout
from switchsum.topologies import fat_tree, leaf_spine
from switchsum.topologies.model import hops_from, neighbours_in

FAT_TREE = fat_tree(4)
DOWN = LinkState(health=Health.DOWN)
DIAMONDS = graph(" ".join(f"j{n}-{side}{n} {side}{n}-j{n + 1}" for n in range(6) for side in "lr"), "j0 j6")


def everyone(topology, **request):
    return place(Request("t", workers=len(topology.workers), **request), topology, [], 8)


class Walker:
    def __init__(self, fabric, tenant):
        self.tenant, self.entries = tenant, wanted_entries(fabric, [tenant], {})
        self.peers = {(k.a, k.a_port): (k.b, k.b_port) for k in fabric.topology.links}
        self.peers |= {far: near for near, far in self.peers.items()}

    def look_up(self, switch, table, **match):
        return dict(self.entries[switch][key(table, **match)].parameters)

    def path(self, switch, host, flow=(layout.PROTOCOL_TCP, 1, 1)):
        """The switches from one to a host."""
        if switch == host.name:
            return ()
        route = self.look_up(switch, "routes", address=(int(ipaddress.IPv4Address(host.address)), 32))
        if "group" in route:
            index = layout.path_index(route["salt"], *flow, route["paths"])
            route = self.look_up(switch, "paths", group=route["group"], index=index)
        return (switch, *self.path(self.peers[switch, route["port"]][0], host, flow))

    def copies(self, node, port, tree):
        """The hosts that get a result which arrives there."""
        if node not in self.entries:
            return [node]
        index = 0 if self.look_up(node, "arrivals", port=port)["role"] == layout.ROLE_UPLINK else tree
        group = self.look_up(node, "trees", tenant=self.tenant.id, tree=index)["group"]
        outputs = self.entries[node][key(MULTICAST, group=group)]
        return sorted(host for out in outputs for host in self.copies(*self.peers[node, out], tree))


@pytest.mark.parametrize("seed", range(60))
def test_routes_are_shortest_and_each_tree_reaches_every_rank_once(seed):
    draw = random.Random(seed)
    while (topology := random_graph(draw) if seed % 10 else FAT_TREE).is_leaf_spine:
        pass
    cut = {(k.a, k.b): DOWN for k in topology.uplinks if draw.random() < 0.15}
    fabric = Fabric.of(topology).with_links(cut)
    tenant = everyone(topology, server=draw.choice(topology.servers).name)
    walker, job = Walker(fabric, tenant), describe(fabric, tenant)
    live = neighbours_in((k.a, k.b) for k in topology.uplinks if (k.a, k.b) not in cut)
    for route in job.routes:
        hops, host = hops_from([route.target], live), topology.rack(route.target)[0]
        assert bool(route.paths) == (route.source in hops)
        for listed in route.paths:
            flows = [(layout.PROTOCOL_TCP, port, job.flow_port) for port in listed.flow_ports]
            flows.append((layout.PROTOCOL_UDP, listed.gradient_port, job.server_port))
            (path,) = {walker.path(route.source, host, flow) for flow in flows}
            assert listed.spine == ("/".join(path[1:-1]) or path[1])
            assert len(path) == hops[route.source] + 1
            assert all(far in live[near] for near, far in itertools.pairwise(path))
    reached = sorted(h.name for h in tenant.ranks if h.leaf in hops_from([tenant.server.leaf], live))
    for tree in range(len(job.result_ports)):
        assert walker.copies(tenant.server.leaf, tenant.server.port, tree) == reached


def test_a_fat_tree_has_a_path_and_a_tree_through_each_core():
    fabric, tenant = Fabric.of(FAT_TREE), everyone(FAT_TREE, server="srv1")
    walker, job = Walker(fabric, tenant), describe(fabric, tenant)
    flows = [
        (layout.PROTOCOL_UDP, p.gradient_port, job.server_port) for p in job.route("leaf8", "leaf1").paths
    ]
    cores = [f"core{n}" for n in (1, 2, 3, 4)]
    assert sorted(walker.path("leaf8", tenant.server, flow)[2] for flow in flows) == cores
    trees = fabric.trees("leaf1", tenant.leaves)
    assert [[far for _, far in tree if "core" in far] for tree in trees] == [[core] for core in cores]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("topology", [FAT_TREE, leaf_spine(4, 3, 1), leaf_spine(2, 16, 1)])
def test_acknowledgements_come_back_the_way_that_their_flow_went(topology, seed):
    fabric, tenant = dataclasses.replace(Fabric.of(topology), hash_seed=seed), everyone(topology)
    walker, job = Walker(fabric, tenant), describe(fabric, tenant)
    for route in job.routes:
        sender, receiver = (topology.rack(leaf)[0] for leaf in (route.source, route.target))
        for port in (port for path in route.paths for port in path.flow_ports):
            there = walker.path(route.source, receiver, (layout.PROTOCOL_TCP, port, job.flow_port))
            back = walker.path(route.target, sender, (layout.PROTOCOL_TCP, job.flow_port, port))
            assert back == there[::-1]


def test_a_next_hop_is_weighed_by_what_can_flow_through_it():
    slow = {("agg1", core): LinkState(25) for core in ("core1", "core2")}
    fabric = Fabric.of(FAT_TREE, link_mbit=100).with_links(slow)
    assert Counter(fabric.turns_between("leaf1", "leaf8")) == {"agg1": 1, "agg2": 2}
    assert fabric.turns_between("leaf1", "leaf2") == ("agg1", "agg2")
    assert describe(fabric, everyone(FAT_TREE)).slowest_mbit == 25


@pytest.mark.parametrize(
    ("direct", "other", "hop"),
    [
        (LinkState(100, verdict=LossVerdict(True, 10)), LinkState(100), "c"),
        (LinkState(100, verdict=LossVerdict(True, 5)), LinkState(100, verdict=LossVerdict(True, 4)), "b"),
        (LinkState(100, verdict=LossVerdict(True, 2)), LinkState(1), "b"),
        (LinkState(100, verdict=LossVerdict(True, 50)), DOWN, "b"),
        (LinkState(100, health=Health.ABSENT), LinkState(100, verdict=LossVerdict(True, 50)), "c"),
        (LinkState(100, health=Health.ABSENT), DOWN, "b"),
    ],
)
def test_a_troubled_link_is_left_only_for_a_better_detour(direct, other, hop):
    fabric = Fabric.of(TRIANGLE, link_mbit=100).with_links({("a", "b"): direct, ("a", "c"): other})
    assert fabric.turns_between("a", "b") == (hop,)


@pytest.mark.parametrize(
    ("topology", "asked", "reason"),
    [
        (TRIANGLE, "spray", None),
        (FAT_TREE, "split", None),
        (FAT_TREE, "spray", "the paths from leaf3 to leaf1 fork at more than one switch"),
        (DIAMONDS, "split", "more than 32 paths lead from j6 to j0"),
    ],
)
def test_a_mode_that_cannot_apply_becomes_ecmp(topology, asked, reason):
    fabric, tenant = Fabric.of(topology), everyone(topology, multipath=asked)
    job, (_, notice) = describe(fabric, tenant), multipath_for(fabric, tenant)
    assert job.multipath == ("ecmp" if reason else asked)
    assert reason in notice if reason else notice is None
    assert all(route.paths for route in job.routes)


def test_a_round_trip_counts_every_link_of_a_line():
    fabric = Fabric.of(LINE, link_mbit=100, delay_us=10)
    job = describe(fabric, everyone(LINE))
    assert fabric.delay_s == pytest.approx(12 * 10e-6)
    assert job.round_trip_s == pytest.approx(12 * (10e-6 + job.packet_s(100)))
