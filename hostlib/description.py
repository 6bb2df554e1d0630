"""The job description: what the controller tells a tenant's hosts, as a versioned JSON file.

The controller replaces the file when a path changes and deletes it when the tenant is evicted.
"""

from __future__ import annotations

import dataclasses
import functools
import ipaddress
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from switchsum.hostlib.errors import JobError

FORMAT_VERSION = 1
JOB_VARIABLE = "SWITCHSUM_JOB"
LEAF_MODES = ("ecmp", "spray")  # Those in which the leaf chooses the path.
MULTIPATH_MODES = ("ecmp", "split", "spray", "adaptive")
CONGESTION_CONTROLS = ("abe", "aimd", "delay", "none")
DEFAULT_CONGESTION = CONGESTION_CONTROLS[0]
MAX_RULE_CHARACTERS = 4096

MAX_TENANTS = 127  # Ids run from 1.
MAX_RANKS = 256
MAX_WORDS = 32
WORD_BYTES = 256
PACKET_OVERHEAD_BYTES = 80  # The IPv4, UDP and aggregation headers.
PEERS_BYTES = 34  # One more header, in packets between ranks.
MAX_FILE_BYTES = 16 << 20

# A tenant's ports are these plus its id. All lie below Linux's ephemeral range.
GRADIENT_PORT_BASE = 0x5200  # UDP, on the server. Its TCP twin carries the control connection.
RESULT_PORT_BASE = 0x5300  # UDP, on each rank.
FLOW_PORT_BASE = 0x5400  # TCP, on each rank.
SOURCE_PORTS = range(0x6000, 0x7000)  # Where the controller looks for ports that hash onto a path.
SPRAY_TOS = 0x04  # The IP type of service (DSCP 1) that asks a leaf to spray.
WORTH_MORE_TURNS = 1.01  # A longer cycle of paths has to carry this much more.


def words_for_mtu(mtu: int) -> int:
    """The most words that fit in one packet; 0 when not even one does."""
    return max(0, min(MAX_WORDS, (mtu - PACKET_OVERHEAD_BYTES) // WORD_BYTES))


def class_in_file(spec: object) -> tuple[str, str]:
    """The two parts of FILE.py:CLASS. Both are empty for anything else."""
    is_text = isinstance(spec, str) and len(spec) <= MAX_RULE_CHARACTERS and spec.isprintable()
    file, _, name = str(spec).rpartition(":") if is_text else ("", "", "")
    return (file, name) if file and name.isidentifier() else ("", "")


def rule_fault(option: str, spec: object, names: Sequence[str]) -> str | None:
    """Why `spec` is neither one of `names` nor a class in a file, or None."""
    if spec in names or all(class_in_file(spec)):
        return None
    return f"{option} is {spec!r:.80}; expected {', '.join(names)} or FILE.py:CLASS"


def rules_fault(multipath: object, congestion: object) -> str | None:
    fault = rule_fault("multipath", multipath, MULTIPATH_MODES)
    return fault or rule_fault("congestion", congestion, CONGESTION_CONTROLS)


@functools.lru_cache(maxsize=1024)
def take_turns(weights: tuple[float, ...], most: int) -> tuple[int, ...]:
    """The cycle of at most `most` turns that carries the most, as places in `weights`.

    A cycle goes as fast as its most overloaded path lets it, so a path that is too narrow for a turn of its
    own gets none. Equal weights get one turn each, in order. Infinite ones share all the turns.
    """
    if math.inf in weights:
        weights = tuple(float(weight == math.inf) for weight in weights)
    counts, best, best_rate = Counter[int](), Counter[int](), 0.0
    for length in range(1, most + 1 if weights else 0):
        # D'Hondt's rule: the next turn goes to the path that it would overload least.
        path = max(range(len(weights)), key=lambda path: weights[path] / (counts[path] + 1))
        counts[path] += 1
        if (rate := length * weights[path] / counts[path]) > best_rate * WORTH_MORE_TURNS:
            best, best_rate = counts.copy(), rate
    spaced = sorted(((turn + 0.5) / count, path) for path, count in best.items() for turn in range(count))
    return tuple(path for _, path in spaced)


@dataclass(frozen=True)
class Endpoint:
    """Where a rank or the server runs."""

    host: str
    address: str
    leaf: str


@dataclass(frozen=True)
class SpinePath:
    """Source ports that a leaf hashes onto one spine, on the way to one other leaf."""

    spine: str  # On other graphs, the switches between the two leaves, as agg1/core2/agg3.
    flow_ports: tuple[int, ...]  # For TCP to the tenant's flow port; any of them will do.
    gradient_port: int  # For UDP to the tenant's gradient port.


@dataclass(frozen=True)
class Route:
    """The paths from one leaf to another, to be taken in turn. There are none while the two are cut off.

    A path is listed as often as its share of the traffic asks.
    """

    source: str
    target: str
    paths: tuple[SpinePath, ...]


@dataclass(frozen=True)
class JobDescription:
    """One tenant, as its hosts see it."""

    tenant: str
    tenant_id: int
    admission: str  # Differs for each admission, so that a reused name or id is told from the old one.
    multipath: str
    words: int  # Words in a full packet.
    link_mbit: float  # The rate of a host's link; 0 when unshaped or unknown.
    server: Endpoint
    ranks: tuple[Endpoint, ...]
    routes: tuple[Route, ...] = ()  # One for each ordered pair of the tenant's leaves.
    result_ports: tuple[int, ...] = ()  # The server's UDP source port for each turn of the multicast trees.
    slowest_mbit: float = 0.0  # The lowest rate of any link that its sums may cross; 0 as above.
    delay_s: float = 0.0  # The longest round trip between two of its hosts, of a packet with no length.
    peer_words: int = 0  # Words in a full packet between ranks; 0 if the switches cannot carry one.
    partition: int = 0  # Where switches multicast sums themselves: its slots, which bound a rank's window.
    congestion: str = DEFAULT_CONGESTION  # For ranks that name none themselves.
    mtu: int = 0  # Of the links; 0 if unknown.

    @property
    def adaptive(self) -> bool:
        """Whether a path rule on the hosts steers: the built-in one, or a user's."""
        return self.multipath not in (*LEAF_MODES, "split")

    @property
    def packet_bytes(self) -> int:
        """A full packet, with its IP header."""
        return self.words * WORD_BYTES + PACKET_OVERHEAD_BYTES

    def packet_s(self, mbit: float) -> float:
        """A full packet's time on a link; 0 on an unshaped one."""
        return 8e-6 * self.packet_bytes / mbit if mbit else 0.0

    @property
    def slowest_packet_s(self) -> float:
        return self.packet_s(self.slowest_mbit)

    @functools.cached_property
    def round_trip_s(self) -> float:
        """Of a full packet to the server and back, through empty queues."""
        links = 4 if all(rank.leaf == self.server.leaf for rank in self.ranks) else 8
        return self.delay_s + links * self.slowest_packet_s

    @property
    def server_port(self) -> int:
        return GRADIENT_PORT_BASE + self.tenant_id

    @property
    def result_port(self) -> int:
        return RESULT_PORT_BASE + self.tenant_id

    @property
    def flow_port(self) -> int:
        return FLOW_PORT_BASE + self.tenant_id

    def route(self, source: str, target: str) -> Route | None:
        """The route between two leaves, or None within one rack."""
        return self._routes_by_leaves.get((source, target))

    @functools.cached_property
    def _routes_by_leaves(self) -> dict[tuple[str, str], Route]:
        return {(route.source, route.target): route for route in self.routes}

    def save(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self))

    @classmethod
    def load(cls, path: Path) -> JobDescription:
        try:
            description = _parse(read_json(path))
            _check(description)
        except OSError as error:
            raise JobError(f"cannot read the job description {path}: {error.strerror}") from error
        except KeyError as error:
            raise JobError(f"the job description {path} lacks the key {error}") from None
        except (TypeError, ValueError) as error:
            raise JobError(f"{path} is not a usable job description: {error}") from None
        return description


def fabric_report_path(job_file: Path) -> Path:
    """Where the controller keeps the tenant's slots and switch counters up to date."""
    return job_file.with_suffix(".fabric.json")


def server_report_path(job_file: Path) -> Path:
    """Where the server keeps its own counters, and those of the ranks, up to date."""
    return job_file.with_suffix(".server.json")


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace `path` in one step, so that a reader never sees half a file."""
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    try:
        with os.fdopen(handle, "w") as file:
            file.write(json.dumps({"version": FORMAT_VERSION, **content}))
        os.chmod(temporary, 0o644)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote, without its version. Raises OSError or ValueError."""
    with open(path, "rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB")
    try:
        content = json.loads(raw)  # Given bytes, json finds the encoding and skips a BOM.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, dict):
        raise ValueError("expected a JSON object")
    version = content.pop("version", None)
    if version != FORMAT_VERSION:
        raise ValueError(f"its format version is {version!r}, and this release reads {FORMAT_VERSION}")
    return content


def read_report(path: Path) -> dict[str, Any]:
    """A report beside a job description, or nothing when this machine has no readable copy."""
    try:
        return read_json(path)
    except (OSError, ValueError):
        return {}


def _parse(raw: dict[str, Any]) -> JobDescription:
    def endpoint(entry: dict[str, Any]) -> Endpoint:
        return Endpoint(str(entry["host"]), str(ipaddress.IPv4Address(entry["address"])), str(entry["leaf"]))

    def path(entry: dict[str, Any]) -> SpinePath:
        ports = tuple(map(int, entry["flow_ports"]))
        return SpinePath(str(entry["spine"]), ports, int(entry["gradient_port"]))

    return JobDescription(
        tenant=str(raw["tenant"]),
        tenant_id=int(raw["tenant_id"]),
        admission=str(raw["admission"]),
        multipath=raw["multipath"],
        words=int(raw["words"]),
        link_mbit=float(raw["link_mbit"]),
        server=endpoint(raw["server"]),
        ranks=tuple(map(endpoint, raw["ranks"])),
        routes=tuple(Route(r["source"], r["target"], tuple(map(path, r["paths"]))) for r in raw["routes"]),
        result_ports=tuple(map(int, raw["result_ports"])),
        slowest_mbit=float(raw.get("slowest_mbit", 0)),
        delay_s=float(raw.get("delay_s", 0)),
        congestion=str(raw.get("congestion", "aimd")),  # What a description from 0.1 meant.
        partition=max(0, int(raw.get("partition", 0))),
        peer_words=min(MAX_WORDS, max(0, int(raw.get("peer_words", 0)))),
        mtu=max(0, int(raw.get("mtu", 0))),
    )


def _check(description: JobDescription) -> None:
    for name, value, most in (
        ("tenant_id", description.tenant_id, MAX_TENANTS),
        ("words", description.words, MAX_WORDS),
        ("the number of ranks", len(description.ranks), MAX_RANKS),
    ):
        if not 1 <= value <= most:
            raise ValueError(f"{name} is {value}; expected 1 to {most}")
    if fault := rules_fault(description.multipath, description.congestion):
        raise ValueError(fault)
    for name, rate in (("link_mbit", description.link_mbit), ("slowest_mbit", description.slowest_mbit)):
        if not 0 <= rate < float("inf"):
            raise ValueError(f"{name} is {rate}; expected a rate, or 0 for unshaped links")
    if not 0 <= description.delay_s < float("inf"):
        raise ValueError(f"delay_s is {description.delay_s}; expected 0 or more seconds")
