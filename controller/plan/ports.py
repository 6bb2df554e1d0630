"""Finds the source ports that the switches' hash puts on a given path."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from switchsum.controller.plan.fabric import Fabric
from switchsum.controller.plan.graph import SwitchPath
from switchsum.hostlib import description as job
from switchsum.p4src import layout

FLOW_PORTS_PER_PATH = 4
SWITCHES_KEPT = 256


class _Traffic(NamedTuple):
    protocol: int
    base_port: int  # The tenant's id is added to it.
    returning: bool = False  # From that port, to the source port.


FLOWS = _Traffic(layout.PROTOCOL_TCP, job.FLOW_PORT_BASE)
ACKNOWLEDGEMENTS = _Traffic(layout.PROTOCOL_TCP, job.FLOW_PORT_BASE, returning=True)
GRADIENTS = _Traffic(layout.PROTOCOL_UDP, job.GRADIENT_PORT_BASE)
RESULTS = _Traffic(layout.PROTOCOL_UDP, job.RESULT_PORT_BASE)


class PortFinder:
    """One tenant's. Its arrays have an element for each of the source ports."""

    def __init__(self, fabric: Fabric, tenant_id: int) -> None:
        self._fabric, self._tenant_id = fabric, tenant_id
        # Each tenant starts its search elsewhere, so that tenants on one host seldom bind the same port.
        start = tenant_id * len(job.SOURCE_PORTS) // layout.TENANTS
        self._ports, *self._digests = np.roll(_port_digests(), -start, axis=1)
        self._next_hops = functools.lru_cache(SWITCHES_KEPT)(self._sort_by_hop)

    def for_trees(self, root: str, count: int) -> tuple[int, ...]:
        choices = self._choices(self._fabric.salt(root), RESULTS, count)
        return tuple(int(self._ports[np.argmax(choices == tree)]) for tree in range(count))

    def for_gradients(self, path: SwitchPath, target: str) -> tuple[int, ...]:
        """One port, if there is any."""
        return tuple(self._ports[self._follow(path, target, GRADIENTS).nonzero()[0][:1]].tolist())

    def for_flows(self, path: SwitchPath, target: str) -> tuple[int, ...]:
        """Ports whose acknowledgements come back the same way, so that one failure takes only one path.

        Those of a narrow path come back on a wide one, since the narrow one's queue would slow the flow.
        """
        source, found = path[0], self._follow(path, target, FLOWS).nonzero()[0]
        same_way = self._follow(path[::-1], source, ACKNOWLEDGEMENTS)[found]
        on_narrow = self._next_hops(target, source, ACKNOWLEDGEMENTS).narrow[found]
        best = np.lexsort((~same_way, on_narrow))[:FLOW_PORTS_PER_PATH]
        return tuple(self._ports[found[best]].tolist())

    def _follow(self, path: SwitchPath, target: str, traffic: _Traffic) -> np.ndarray:
        """Whether each switch of `path` passes a port on to the next one."""
        follows = np.ones(len(self._ports), bool)
        for switch, hop in itertools.pairwise(path):
            # In a leaf-spine fabric, only a leaf has a choice.
            if switch == path[0] or not self._fabric.topology.is_leaf_spine:
                follows &= self._next_hops(switch, target, traffic).taken.get(hop, False)
        return follows

    def _sort_by_hop(self, switch: str, target: str, traffic: _Traffic) -> _NextHops:
        turns = self._fabric.turns_between(switch, target)
        choices = self._choices(self._fabric.salt(switch, target), traffic, len(turns))
        taken: dict[str, np.ndarray] = {}
        for turn, hop in enumerate(turns):
            taken[hop] = taken[hop] | (choices == turn) if hop in taken else choices == turn
        weights, narrow = Counter(turns), np.zeros(len(choices), bool)
        widest = max(weights.values(), default=0)
        for hop in (hop for hop, weight in weights.items() if 2 * weight <= widest):
            narrow |= taken[hop]
        return _NextHops(taken, narrow)

    def _choices(self, salt: int, traffic: _Traffic, count: int) -> np.ndarray:
        port = traffic.base_port + self._tenant_id
        rest = layout.flow_digest(salt, traffic.protocol, *((port, 0) if traffic.returning else (0, port)))
        return np.asarray(layout.digest_index(self._digests[traffic.returning] ^ rest, count), np.uint8)


class _NextHops(NamedTuple):
    taken: dict[str, np.ndarray]  # For each, the ports that go there.
    narrow: np.ndarray  # The ports whose hop has at most half the weight of the widest.


@functools.cache
def _port_digests() -> np.ndarray:
    """The ports, and what each changes in a digest as source and as target. A CRC is linear."""
    none = layout.flow_digest(0, 0, 0, 0)
    as_source = [layout.flow_digest(0, 0, port, 0) ^ none for port in job.SOURCE_PORTS]
    as_target = [layout.flow_digest(0, 0, 0, port) ^ none for port in job.SOURCE_PORTS]
    return np.array([job.SOURCE_PORTS, as_source, as_target], np.uint32)
