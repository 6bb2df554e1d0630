"""The Mininet network: hosts, the switches' ports and the cables between them."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import subprocess
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import mininet.link
import mininet.net
import mininet.node

from switchsum.lab import linux, offloads
from switchsum.lab.errors import LabError
from switchsum.lab.options import interface_name
from switchsum.topologies import GATEWAY_ADDRESS, GATEWAY_MAC, Host, Topology

T = TypeVar("T")

TOOL_TIMEOUT_S = 60
RTO_MIN_MS = 20  # Linux's 200 ms suits the Internet; here it would be a hundred round trips.


class _Net(mininet.net.Mininet):
    inited = True  # Skips Mininet.init, which raises machine-wide sysctls.


class _MininetNode(mininet.node.Node):
    def startShell(self, mnopts: str | None = None) -> None:
        super().startShell("-d")  # Without -c, which closes every possible descriptor one at a time.
        self.cmd("enable -n exit")  # After `h1 exit`, the prompt would wait for that shell forever.


class LabHost(_MininetNode, mininet.node.Host):
    def _popen(self, cmd: list[str], **params: Any) -> Any:
        if self.shell is None:  # The host's own shell: it gets a host name too.
            cmd = ["unshare", "--uts", *cmd]
        return super()._popen(cmd, **params)


class P4Switch(_MininetNode, mininet.node.Switch):
    """The ports of a switch. Its process belongs to the supervisor."""


class _Interface(mininet.link.Intf):
    def config(self, **_: Any) -> dict[str, Any]:
        return {}  # Mininet would run ifconfig several times for each; `Network` does it in batches.


class _VethPair(mininet.link.Link):
    @classmethod
    def makeIntfPair(cls, *_: Any, **__: Any) -> None:
        """`Network` has made all pairs with one command."""


def batch(tool: str, commands: Iterable[str]) -> None:
    """Run `ip` or `tc` once for many commands, in the calling thread's network."""
    lines = list(commands)
    if not lines:
        return
    try:
        done = subprocess.run(
            [tool, "-batch", "-"],
            input="\n".join(lines) + "\n",
            capture_output=True,
            text=True,
            timeout=TOOL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise LabError(f"{tool} did not finish within {TOOL_TIMEOUT_S} s") from None
    if done.returncode:
        reason, _, number = (done.stderr or done.stdout).strip().partition("\nCommand failed -:")
        culprit = lines[int(number) - 1] if number.isdigit() else lines[0]
        raise LabError(f"`{tool} {culprit}` failed: {reason or f'status {done.returncode}'}")


def mount_private_files(topology: Topology, folder: Path) -> None:
    """Give the lab its own /proc and /sys, and an /etc/hosts that knows its hosts."""
    lines = [f"{host.address} {host.name}" for host in topology.hosts]
    # PyTorch's store listens on IPv6, and warns of each peer whose mapped address has no name.
    lines += [f"::ffff:{host.address} {host.name}.mapped" for host in topology.hosts]
    lines += [f"127.0.0.1 localhost {socket.gethostname()}", "::1 localhost"]
    (folder / "hosts").write_text("\n".join(lines) + "\n")
    try:
        linux.mount("none", "/", "", linux.MS_SLAVE_TREE)  # Mounts made here never reach the machine.
        linux.mount("proc", "/proc", "proc", linux.MS_SAFE)
        linux.mount("sysfs", "/sys", "sysfs", linux.MS_SAFE)
        if Path("/etc/hosts").exists():
            linux.mount(str(folder / "hosts"), "/etc/hosts", "", linux.MS_BIND)
    except OSError as error:
        raise LabError(
            f"cannot {error.filename} in the lab's namespaces: {error.strerror}; run as root or allow user "
            "namespaces (docs/lab.md says how), and give a container --privileged"
        ) from None


class LabNetwork:
    """Builds the topology inside the calling process's namespaces. The switches share its network."""

    def __init__(self, topology: Topology, offloading: bool = False) -> None:
        self.topology = topology
        self._set_offloads = offloads.keep_known if offloading else linux.disable_offloads
        self.net = _Net(
            controller=None, build=False, host=LabHost, switch=P4Switch, link=_VethPair, intf=_Interface
        )
        self._namespaces: dict[str, linux.Namespaces] = {}
        _silence_ipv6()
        for number, switch in enumerate(topology.switches, 1):
            self.net.addSwitch(switch.name, dpid=f"{number:x}")
        for host in topology.hosts:
            node = self.net.addHost(host.name, ip=f"{host.address}/32", mac=host.mac)
            self._namespaces[host.name] = linux.Namespaces(node.pid)
        self._lay_cables()
        subnets = sorted({str(ipaddress.ip_interface(f"{h.address}/24").network) for h in topology.hosts})
        for host in topology.hosts:
            self.inside(host.name, partial(self._configure, host, subnets))
            interface = self.net[host.name].defaultIntf()
            interface.ip, interface.prefixLen, interface.mac = host.address, 32, host.mac
        self.net.built = True

    def inside(self, node: str | None, function: Callable[[], T]) -> T:
        """Call `function` on a host. For a switch, or None, that is right here."""
        return self._namespaces[node].call(function) if node in self._namespaces else function()

    def ports(self, switch: str) -> dict[int, str]:
        """A switch's interfaces, by port."""
        return {port: face.name for port, face in sorted(self.net[switch].intfs.items()) if face.name != "lo"}

    def traffic(self) -> dict[str, dict[str, dict[str, int]]]:
        """What each node has sent to each neighbour. A link's upper end is here, and sees both ways."""
        rows = (line.partition(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
        counts = {name.strip(): list(map(int, numbers.split())) for name, _, numbers in rows}
        sent: dict[str, dict[str, dict[str, int]]] = {}
        for link in self.topology.links:
            upper = counts[interface_name(link.b, link.b_port)]
            sent.setdefault(link.a, {})[link.b] = {"bytes": upper[0], "packets": upper[1]}
            sent.setdefault(link.b, {})[link.a] = {"bytes": upper[8], "packets": upper[9]}
        return sent

    def _lay_cables(self) -> None:
        mtu = self.topology.mtu
        commands = []
        for link in self.topology.links:
            lower, upper = interface_name(link.a, link.a_port), interface_name(link.b, link.b_port)
            place = "" if self.topology.is_uplink(link) else f"netns {self.net[link.a].pid}"
            commands.append(f"link add name {upper} mtu {mtu} type veth peer name {lower} mtu {mtu} {place}")
            self.net.addLink(
                link.a,
                link.b,
                link.a_port,
                link.b_port,
                intfName1=lower,
                intfName2=upper,
                addr1=None,
                addr2=None,
            )
        batch("ip", commands)
        ports = [name for switch in self.topology.switches for name in self.ports(switch.name).values()]
        for name in ports:
            self._set_offloads(name)
        batch("ip", (f"link set dev {name} arp off up" for name in ports))
        batch("ip", ["link set dev lo up"])

    def _configure(self, host: Host, subnets: list[str]) -> None:
        name = interface_name(host.name, 0)
        socket.sethostname(host.name)
        _silence_ipv6(name)
        Path("/proc/sys/net/ipv4/tcp_ecn").write_text("1")
        Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle").write_text("0")  # Training pauses every step.
        if 0 < (self.topology.link(host.name, host.leaf).mbit or 0) < offloads.LEAST_MBIT:
            _even_out_bursts()
        self._set_offloads(name)
        # RFC 6928's first window. Linux sends ten segments of any size, and jumbo ones flood a queue.
        window = min(10, max(2, 14600 // (self.topology.mtu - 40)))
        # There is no default route, so a look-up of an outside name fails at once instead of timing out.
        route = f"via {GATEWAY_ADDRESS} dev {name} onlink rto_min {RTO_MIN_MS}ms initcwnd {window}"
        commands = [
            "link set dev lo up",
            f"link set dev {name} address {host.mac} up",
            f"address add {host.address}/32 dev {name}",
            f"neighbour add {GATEWAY_ADDRESS} lladdr {GATEWAY_MAC} dev {name} nud permanent",
        ]
        batch("ip", commands + [f"route add {subnet} {route}" for subnet in subnets])


def _even_out_bursts() -> None:
    """Since 5.18, Linux gives longer bursts to a connection that once saw a short round trip.

    Connections take turns in a host's queue by the burst, so one that began under load would starve.
    """
    with contextlib.suppress(FileNotFoundError):
        Path("/proc/sys/net/ipv4/tcp_tso_rtt_log").write_text("0")


def _silence_ipv6(interface: str = "default") -> None:
    """Its neighbour discovery would be the only traffic that nobody asked for."""
    with contextlib.suppress(FileNotFoundError):  # A kernel without IPv6 is silent already.
        Path(f"/proc/sys/net/ipv6/conf/{interface}/disable_ipv6").write_text("1")
