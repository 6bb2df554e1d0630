"""What the controller must know of the P4 program beyond its P4Info. sizes.p4 has the same numbers."""

import struct
import zlib
from typing import Any

CPU_PORT = 255
TENANTS = 128
SLOTS = 2048
RING_BITS = 10
ROUTES = 4096
SPINES = 16
PATH_GROUPS = 256
CROWDED_PART = 4

ETHERTYPE_PROBE = 0x88B5
PROTOCOL_TCP = 6
PROTOCOL_UDP = 17

ROLE_HOST = 1
ROLE_UPLINK = 2
ROLE_DOWNLINK = 3

TENANT_COUNTERS = (
    "offered",
    "summed",
    "spilled_collision",
    "spilled_unallocated",
    "expired",
    "bypassed",
    "duplicate",
    "refused",
    "marked",
)
PORT_COUNTERS = ("received", "sent", "lost_in", "lost_out", "malformed", "unroutable", "port_marks")
SLOT_COUNTERS = ("claimed", "released")  # By tenant.
OPTIONAL_COUNTERS = ("port_marks", "crowded", *SLOT_COUNTERS)  # A user's copy of the program may lack these.

_HASHED = struct.Struct("!IBHH")


def path_index(salt: int, protocol: int, source_port: int, target_port: int, count: int) -> int:
    """Which of `count` paths or trees a leaf picks for a flow that is not sprayed (multipath.p4)."""
    return int(digest_index(flow_digest(salt, protocol, source_port, target_port), count))


def flow_digest(salt: int, protocol: int, source_port: int, target_port: int) -> int:
    return zlib.crc32(_HASHED.pack(salt, protocol, source_port, target_port))


def digest_index(digest: Any, count: int) -> Any:
    """It takes a number, or an array of them."""
    return ((digest * 0x9E3779B1 & 0xFFFFFFFF) >> 16) * count >> 16
