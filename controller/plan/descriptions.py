"""What a tenant's hosts are told: its job description."""

from __future__ import annotations

import dataclasses
import itertools

from switchsum.controller.plan.fabric import ROUND_TRIP_LINKS, Fabric
from switchsum.controller.plan.fallback import multipath_for
from switchsum.controller.plan.graph import SwitchPath
from switchsum.controller.plan.ports import PortFinder
from switchsum.controller.plan.tenant import Tenant
from switchsum.controller.plan.weights import PATH_TURNS
from switchsum.hostlib import description as job
from switchsum.topologies import Host


def describe(fabric: Fabric, tenant: Tenant, partition: int = 0) -> job.JobDescription:
    root, ports = tenant.server.leaf, PortFinder(fabric, tenant.id)
    rates = [fabric.links[host.name, host.leaf].mbit for host in tenant.ranks]
    others = [fabric.links[tenant.server.name, root].mbit]
    routes = tuple(_route(fabric, ports, *leaves) for leaves in itertools.permutations(tenant.leaves, 2))
    if fabric.topology.is_leaf_spine:
        others += [fabric.links[route.source, path.spine].mbit for route in routes for path in route.paths]
    else:
        others += [fabric.graph.links[edge].mbit for edge in fabric.graph.edges_among(tenant.leaves)]
    description = job.JobDescription(
        tenant=tenant.name,
        tenant_id=tenant.id,
        admission=tenant.admission,
        multipath=multipath_for(fabric, tenant)[0],
        words=job.words_for_mtu(fabric.topology.mtu),
        link_mbit=min(filter(None, rates), default=0.0),
        server=_endpoint(tenant.server),
        ranks=tuple(map(_endpoint, tenant.ranks)),
        routes=routes,
        result_ports=ports.for_trees(root, len(fabric.trees(root, tenant.leaves))),
        slowest_mbit=min(filter(None, rates + others), default=0.0),
        peer_words=job.words_for_mtu(fabric.topology.mtu - job.PEERS_BYTES) if fabric.joins_peers else 0,
        mtu=fabric.topology.mtu,
        partition=partition,
        congestion=tenant.congestion,
        delay_s=fabric.delay_among((*tenant.ranks, tenant.server)),
    )
    # Hosts allow for a packet's time on the links of a leaf-spine fabric. To them, any more are delay.
    more_links = fabric.round_trip_links_among(tenant.leaves) - ROUND_TRIP_LINKS
    more_s = more_links * description.slowest_packet_s
    return dataclasses.replace(description, delay_s=description.delay_s + more_s)


def _route(fabric: Fabric, ports: PortFinder, source: str, target: str) -> job.Route:
    """A path's name lists the switches on the way, as spine2 or agg1/core2/agg3."""
    turns: list[SwitchPath]
    if fabric.topology.is_leaf_spine:
        turns = [(source, spine, target) for spine in fabric.turns_between(source, target)]
    else:
        shares = fabric.graph.paths(source, target)
        known = list(shares)
        turns = [known[turn] for turn in job.take_turns(tuple(shares.values()), PATH_TURNS)]
    paths = {}
    for path in dict.fromkeys(turns):
        flows, gradients = ports.for_flows(path, target), ports.for_gradients(path, target)
        if flows and gradients:
            name = "/".join(switch for switch in path[1:] if switch != target) or target
            paths[path] = job.SpinePath(name, flows, gradients[0])
    return job.Route(source, target, tuple(paths[path] for path in turns if path in paths))


def _endpoint(host: Host) -> job.Endpoint:
    return job.Endpoint(host.name, host.address, host.leaf)
