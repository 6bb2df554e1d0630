"""The entries that each switch should hold: a pure function of the fabric, the tenants and their slots."""

from __future__ import annotations

import functools
import ipaddress
from collections import defaultdict
from collections.abc import Iterable, Mapping

from switchsum.controller.plan.entries import Action, Entries, action, group, key
from switchsum.controller.plan.fabric import Fabric, LinkName
from switchsum.controller.plan.peers import peer_entries
from switchsum.controller.plan.policies import Allocation, Design
from switchsum.controller.plan.tenant import Tenant
from switchsum.p4src import layout
from switchsum.topologies import Host

PROBE_GROUP = (
    1  # The links of which a switch is the lower end. A tenant's groups start at its id times layout.SPINES.
)

Allocations = Mapping[str, Mapping[str, Allocation]]  # By leaf, then by tenant.


def wanted_entries(
    fabric: Fabric, tenants: Iterable[Tenant], allocations: Allocations, design: Design = "switchsum"
) -> dict[str, Entries]:
    """Every switch's entries. A tenant that `allocations` leaves out of a leaf has no slots there."""
    wanted = {switch: dict(entries) for switch, entries in _fabric_entries(fabric).items()}
    lifetime_us = round(fabric.slot_lifetime_s * 1e6)
    for tenant in tenants:
        for switch, entries in _tenant_entries(fabric, tenant).items():
            wanted[switch].update(entries)
        for leaf, bitmap in tenant.expected.items():
            allocation = allocations.get(leaf, {}).get(tenant.name, Allocation())
            wanted[leaf].update(_aggregation(tenant.id, bitmap, allocation, lifetime_us))
            if design == "atp":
                wanted[leaf][key("baselines", tenant=tenant.id)] = action("keep_until_result")
        if design == "switchml" and tenant.levels:
            root, everyone = tenant.server.leaf, (1 << len(tenant.ranks)) - 1
            answer = action("answer_here", bitmap=everyone, trees=len(fabric.trees(root, tenant.leaves)))
            wanted[root][key("baselines", tenant=tenant.id)] = answer
    return wanted


@functools.lru_cache(maxsize=2)
def _fabric_entries(fabric: Fabric) -> dict[str, Entries]:
    topology = fabric.topology
    wanted: dict[str, Entries] = {switch.name: {} for switch in topology.switches}

    def lossy(name: str, source: str, target: str, **parameters: int) -> Action:
        if fabric.seed is None:
            return action(name, **parameters)
        return action(f"{name}_seeded", **parameters, loss_seed=fabric.loss_seed(source, target))

    for host in topology.hosts:
        state, leaf = fabric.links[host.name, host.leaf], wanted[host.leaf]
        loss_ppm = _ppm(state.loss)
        leaf[key("arrivals", port=host.port)] = lossy(
            "attach", host.name, host.leaf, role=layout.ROLE_HOST, loss_ppm=loss_ppm
        )
        leaf[key("departures", port=host.port)] = lossy(
            "to_host",
            host.leaf,
            host.name,
            mac=int(host.mac.replace(":", ""), 16),
            address=_address(host),
            loss_ppm=loss_ppm,
            **_marking(fabric, (host.name, host.leaf)),
        )
        leaf[key("routes", address=(_address(host), 32))] = action("output", port=host.port)

    for link in topology.uplinks:
        state = fabric.links[link.a, link.b]
        ends = ((link.a, link.a_port, layout.ROLE_UPLINK), (link.b, link.b_port, layout.ROLE_DOWNLINK))
        for switch, port, role in ends:
            wanted[switch][key("arrivals", port=port)] = lossy(
                "attach", link.b if switch == link.a else link.a, switch, role=role, loss_ppm=_ppm(state.loss)
            )
            wanted[switch][key("departures", port=port)] = action(
                "to_switch", **_marking(fabric, (link.a, link.b))
            )
        for host in topology.rack(link.a) if topology.is_leaf_spine else ():
            wanted[link.b][key("routes", address=(_address(host), 32))] = action("output", port=link.b_port)

    for link in topology.links if fabric.ack_priority else ():
        for node, port in ((link.a, link.a_port), (link.b, link.b_port)):
            if node in wanted:
                expedite = action("expedite", priority=fabric.ack_priority)
                wanted[node][key("acknowledgements", port=port)] = expedite

    for source in (s.name for s in (topology.leaves if topology.is_leaf_spine else topology.switches)):
        if uplinks := [link.a_port for link in topology.uplinks if link.a == source]:
            wanted[source].update(group(PROBE_GROUP, uplinks))
        for number, target in enumerate(leaf.name for leaf in topology.leaves):
            if target != source:
                wanted[source].update(_paths(fabric, source, target, number))
    return wanted


def _paths(fabric: Fabric, source: str, target: str, number: int) -> Entries:
    hops = fabric.turns_between(source, target)
    entries: Entries = {
        key("paths", group=number, index=index): action("output", port=_ports(fabric)[source, hop])
        for index, hop in enumerate(hops)
    }
    spread = action("spread", group=number, paths=len(hops), salt=fabric.salt(source, target))
    for host in fabric.topology.rack(target) if hops else ():
        entries[key("routes", address=(_address(host), 32))] = spread
    return entries


@functools.lru_cache(maxsize=2 * layout.TENANTS)
def _tenant_entries(fabric: Fabric, tenant: Tenant) -> dict[str, Entries]:
    """Its multicast trees and its members, which do not depend on its slots."""
    wanted: dict[str, Entries] = defaultdict(dict)
    root, ports = tenant.server.leaf, _ports(fabric)
    racks = {leaf: [host.port for host in tenant.ranks if host.leaf == leaf] for leaf in tenant.leaves}

    def replicate(switch: str, tree: int, outputs: list[int]) -> None:
        if outputs:
            number = tenant.id * layout.SPINES + tree
            wanted[switch].update(group(number, outputs))
            wanted[switch][key("trees", tenant=tenant.id, tree=tree)] = action("replicate", group=number)

    trees = fabric.trees(root, tenant.leaves)
    for leaf in tenant.leaves:
        replicate(leaf, 0, racks[leaf])
    for index, tree in enumerate(trees):
        onward: dict[str, list[int]] = {root: [], **{far: [] for _, far in tree}}
        for near, far in tree:
            onward[near].append(ports[near, far])
        # A result that comes down a link is looked up as tree 0.
        from_above = {far for near, far in tree if (far, near) in fabric.links}
        for switch, outputs in onward.items():
            if switch not in from_above:
                replicate(switch, index, racks.get(switch, []) + outputs)
            elif outputs:
                replicate(switch, 0, racks.get(switch, []) + outputs)

    for rank, host in enumerate(tenant.ranks):
        wanted[host.leaf][key("members", port=host.port, tenant=tenant.id)] = action(
            "rank", bitmap=1 << rank, server_address=_address(tenant.server)
        )
    wanted[root][key("members", port=tenant.server.port, tenant=tenant.id)] = action(
        "server", trees=len(trees), salt=fabric.salt(root)
    )
    if fabric.joins_peers:
        for switch, entries in peer_entries(tenant, trees, ports, fabric.salt(root)).items():
            wanted[switch].update(entries)
    return dict(wanted)


@functools.lru_cache(maxsize=4096)
def _aggregation(tenant_id: int, bitmap: int, allocation: Allocation, lifetime_us: int) -> Entries:
    reserved, pool = allocation.reserved or range(0), allocation.pool or range(0)
    return {
        key("tenants", tenant=tenant_id): action(
            "aggregate",
            bitmap=bitmap,
            reserved_base=reserved.start,
            reserved_count=len(reserved),
            pool_base=pool.start,
            pool_count=len(pool),
            lifetime_us=lifetime_us,
        )
    }


@functools.lru_cache(maxsize=2)
def _ports(fabric: Fabric) -> dict[tuple[str, str], int]:
    """The port of one switch that leads to another."""
    uplinks = fabric.topology.uplinks
    return {(up.a, up.b): up.a_port for up in uplinks} | {(up.b, up.a): up.b_port for up in uplinks}


def _marking(fabric: Fabric, name: LinkName) -> dict[str, int]:
    """The virtual queue of a port. An unshaped link has no rate to drain one at, and marks nothing."""
    if not (mbit := fabric.links[name].mbit):
        return {"byte_ps": 0, "mark_bytes": 0, "limit_bytes": 0}
    return {
        "byte_ps": round(min(8e6 / mbit, 2**32 - 1)),
        "mark_bytes": fabric.mark_bytes(name),
        "limit_bytes": fabric.buffer_bytes(name),
    }


def _ppm(percent: float) -> int:
    return round(percent * 10_000)


@functools.lru_cache(maxsize=4096)
def _address(host: Host) -> int:
    return int(ipaddress.IPv4Address(host.address))
