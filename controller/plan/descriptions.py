"""What a tenant's hosts are told: its job description."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from switchsum.controller.plan.fabric import ROUND_TRIP_LINKS, Fabric
from switchsum.controller.plan.fallback import multipath_for
from switchsum.controller.plan.graph import SwitchPath
from switchsum.controller.plan.tenant import Tenant
from switchsum.controller.plan.weights import PATH_TURNS
from switchsum.hostlib import description as job
from switchsum.p4src import layout
from switchsum.topologies import Host

FLOW_PORTS_PER_PATH = 4


def describe(fabric: Fabric, tenant: Tenant, partition: int = 0) -> job.JobDescription:
    def ports(salt: int, protocol: int, base: int, paths: int) -> list[tuple[int, ...]]:
        return source_ports(tenant.id, salt, protocol, base + tenant.id, paths, 1)

    def route(source: str, target: str) -> job.Route:
        if not fabric.topology.is_leaf_spine:
            return _graph_route(fabric, tenant.id, source, target)
        spines, salt = fabric.turns_between(source, target), fabric.salt(source, target)
        flow_port, preferred = (
            job.FLOW_PORT_BASE + tenant.id,
            _returns_well(fabric, tenant.id, source, target),
        )
        flows = source_ports(
            tenant.id, salt, layout.PROTOCOL_TCP, flow_port, len(spines), FLOW_PORTS_PER_PATH, preferred
        )
        gradients = ports(salt, layout.PROTOCOL_UDP, job.GRADIENT_PORT_BASE, len(spines))
        paths = {spine: job.SpinePath(spine, flows[n], gradients[n][0]) for n, spine in enumerate(spines)}
        return job.Route(source, target, tuple(paths[spine] for spine in spines))

    root = tenant.server.leaf
    trees = len(fabric.trees(root, tenant.leaves))
    results = ports(fabric.salt(root), layout.PROTOCOL_UDP, job.RESULT_PORT_BASE, trees)
    rates = [fabric.links[host.name, host.leaf].mbit for host in tenant.ranks]
    others = [fabric.links[tenant.server.name, root].mbit]
    routes = tuple(itertools.starmap(route, itertools.permutations(tenant.leaves, 2)))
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
        result_ports=tuple(port for (port,) in results),
        slowest_mbit=min(filter(None, rates + others), default=0.0),
        peer_words=job.words_for_mtu(fabric.topology.mtu - job.PEERS_BYTES) if fabric.joins_peers else 0,
        partition=partition,
        congestion=tenant.congestion,
        delay_s=fabric.delay_among((*tenant.ranks, tenant.server)),
    )
    # Hosts allow for a packet's time on the links of a leaf-spine fabric. To them, any more are delay.
    more_links = fabric.round_trip_links_among(tenant.leaves) - ROUND_TRIP_LINKS
    more_s = more_links * description.slowest_packet_s
    return dataclasses.replace(description, delay_s=description.delay_s + more_s)


def _graph_route(fabric: Fabric, tenant_id: int, source: str, target: str) -> job.Route:
    """Ports that every switch on the way hashes onto one path. Its name lists them, as agg1/core2/agg3."""
    shares, next_hops = fabric.graph.paths(source, target), fabric.graph.toward(target)
    known = list(shares)
    turns = [known[turn] for turn in job.take_turns(tuple(shares.values()), PATH_TURNS)]
    salt = functools.cache(fabric.salt)

    def ports(
        protocol: int, base: int, each: int, preferred: Callable[[int], bool]
    ) -> dict[SwitchPath, list[int]]:
        found: dict[SwitchPath, list[int]] = {path: [] for path in turns}
        missing = len(found) * each
        for port in _candidates(tenant_id, preferred):
            if not missing:
                break
            path: SwitchPath = (source,)
            while path not in shares:
                hops = next_hops[path[-1]]
                choice = len(hops) - 1 and layout.path_index(
                    salt(path[-1], target), protocol, port, base + tenant_id, len(hops)
                )
                path += (hops[choice],)
            if path in found and len(found[path]) < each:
                found[path].append(port)
                missing -= 1
        return found

    preferred = _returns_well(fabric, tenant_id, source, target)
    flows = ports(layout.PROTOCOL_TCP, job.FLOW_PORT_BASE, FLOW_PORTS_PER_PATH, preferred)
    gradients = ports(layout.PROTOCOL_UDP, job.GRADIENT_PORT_BASE, 1, bool)
    paths = []
    for path in turns:
        if flows[path] and gradients[path]:
            name = "/".join(switch for switch in path[1:] if switch != target) or target
            paths.append(job.SpinePath(name, tuple(flows[path]), gradients[path][0]))
    return job.Route(source, target, tuple(paths))


def _returns_well(fabric: Fabric, tenant_id: int, source: str, target: str) -> Callable[[int], bool]:
    """Whether a port's acknowledgements return on a wide path: a narrow one's queue would slow the flow."""
    flow_port, tcp = job.FLOW_PORT_BASE + tenant_id, layout.PROTOCOL_TCP
    back, salt = fabric.turns_between(target, source), fabric.salt(target, source)
    weights = Counter(back)
    wide = [2 * weights[spine] > max(weights.values()) for spine in back]

    def returns_well(port: int) -> bool:
        return all(wide) or wide[layout.path_index(salt, tcp, flow_port, port, len(back))]

    return returns_well


def source_ports(
    tenant_id: int,
    salt: int,
    protocol: int,
    target_port: int,
    paths: int,
    each: int,
    preferred: Callable[[int], bool] = bool,
) -> list[tuple[int, ...]]:
    """For each of `paths`, `each` source ports that a leaf hashes onto it, `preferred` ones if it can."""
    found: list[list[int]] = [[] for _ in range(paths)]
    missing = paths * each
    for port in _candidates(tenant_id, preferred):
        if not missing:
            break
        path = found[layout.path_index(salt, protocol, port, target_port, paths)]
        if len(path) < each:
            path.append(port)
            missing -= 1
    return [tuple(path) for path in found]


def _candidates(tenant_id: int, preferred: Callable[[int], bool]) -> Iterator[int]:
    """Each tenant starts its search elsewhere, so that tenants on one host seldom bind the same port."""
    start = tenant_id * len(job.SOURCE_PORTS) // layout.TENANTS
    once, again = itertools.tee(itertools.chain(job.SOURCE_PORTS[start:], job.SOURCE_PORTS[:start]))
    return itertools.chain(filter(preferred, once), itertools.filterfalse(preferred, again))


def _endpoint(host: Host) -> job.Endpoint:
    return job.Endpoint(host.name, host.address, host.leaf)
