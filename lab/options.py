"""A lab's options, and the settings that they come to on this machine before anything runs."""

# ruff: noqa: RUF009 (`option` returns a field)
from __future__ import annotations

import json
import os
import shutil
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from switchsum import p4src, topologies
from switchsum.controller.errors import BadRequest
from switchsum.controller.plan.fabric import Fabric
from switchsum.controller.plan.options import FOLDER, PERCENT, RATE, Domain, FabricOptions, PathLike, option
from switchsum.lab.errors import LabError, LabUsageError
from switchsum.lab.offloads import obstacle, worthwhile
from switchsum.topologies import Topology

FORMAT_VERSION = 1
BMV2 = "simple_switch_grpc"
DEFAULT_MBIT = {"embedded": 200.0, "bmv2": 25.0}  # What each switch sustains on two cores.
SWITCH = Domain(str, choices=("auto", "bmv2", "embedded"))
CLOCK = Domain(str, choices=("real", "virtual"))
HOST_TIME = Domain(float, "D", most=1_000_000, unit="microseconds")
MAX_INTERFACE_NAME = 15
PROGRESS_LOGGER = "switchsum.progress"  # A long run on the virtual clock says here how far it has come.
UNSEEDED_LOSS = (
    "The seed does not reach the injected loss: BMv2's random() cannot be seeded, and --program lacks the "
    "actions attach_seeded and to_host_seeded. Copy them from p4src/, or use --switch embedded."
)


@dataclass(frozen=True, kw_only=True)
class LabOptions(FabricOptions):
    """The fabric's options, and those that mean nothing to a controller."""

    error = LabUsageError

    switch: str = option(SWITCH, f"auto, the default, takes BMv2 when {BMV2} is on PATH.", "auto")
    pcap: PathLike | None = option(FOLDER, "Capture each link's frames into DIR.")
    offloads: bool | None = option(
        Domain(bool, "on|off"), "Carry frames in trains, which saves CPU. By default, on where it can help."
    )
    clock: str = option(
        CLOCK, "virtual runs the same P4 and protocol in simulated time, at any rate.", "real"
    )
    host_delay_us: float = option(HOST_TIME, "Virtual clock: a host's time to react. 1 by default.", 1.0)
    host_jitter: float = option(PERCENT, "Virtual clock: how much that time varies. 10 by default.", 10.0)
    coalesce_us: float | None = option(
        HOST_TIME, "Virtual clock: the least time between a host's wake-ups. By default, that of 32 KB."
    )


@dataclass(frozen=True, kw_only=True)
class LabSettings(LabOptions):
    """The options with the switch and the offloads decided, and every path absolute."""

    topology: Topology  # Settled: read rates and loss from here.
    offloads: bool = option(Domain(bool), "", False)

    @classmethod
    def resolve(cls, source: Topology | PathLike, options: LabOptions) -> LabSettings:
        topology = topologies.load(source if isinstance(source, str | Topology) else Path(source))
        if options.uplink_mbit is not None and not topology.uplinks:
            raise LabUsageError(f"uplink_mbit is set, but {topology.name} has no uplinks")
        virtual = options.clock == "virtual"
        _check_clock(options)
        switch = "embedded" if virtual else choose_switch(options.switch)
        if switch == "bmv2" and options.ack_priority:
            raise LabUsageError("ack_priority needs the embedded switch: a lab's BMv2 has one queue a port")
        topology = options.settle(topology, DEFAULT_MBIT[switch])
        for link in topology.links:
            RATE.check(f"the rate between {link.a} and {link.b}", link.mbit, LabUsageError)
            if virtual and not link.mbit:
                raise LabUsageError(f"the virtual clock needs a rate between {link.a} and {link.b}, not 0")
        try:
            Fabric.of(topology)
        except BadRequest as error:
            raise LabUsageError(str(error)) from None
        values = LabOptions.given_in(options)
        for name, field in LabOptions.declared().items():
            if name in values and field.metadata["domain"] is FOLDER:
                values[name] = os.path.abspath(values[name])
        file, colon, policy_name = options.policy.rpartition(":")
        if colon:
            values["policy"] = f"{os.path.abspath(file)}:{policy_name}"
        offloads = not virtual and _choose_offloads(
            options.offloads, topology, switch, capturing=options.pcap is not None
        )
        values.update(topology=topology, switch=switch, offloads=offloads)
        return cls(**values)

    def prepare(self) -> None:
        """Check the files that the settings name, and compile the user's program if it has changed."""
        program = prepare_program(self.program)
        self.ack_queue(program.expedites_acks, has_queues=False)
        if self.pcap:
            try:
                os.makedirs(self.pcap, exist_ok=True)
                tempfile.TemporaryFile(dir=self.pcap).close()
            except OSError as error:
                raise LabUsageError(f"cannot write captures to {self.pcap}: {error.strerror}") from None
        if self.switch == "embedded" and self.clock == "real":
            check_embedded(program)

    def program_seeds_loss(self) -> bool:
        return prepare_program(self.program).seeds_loss

    def seed_misses_loss(self) -> bool:
        """The embedded switch seeds its own random(), whatever the program."""
        return self.seed is not None and self.switch == "bmv2" and not self.program_seeds_loss()

    def save(self, path: Path) -> None:
        path.write_text(
            json.dumps({"version": FORMAT_VERSION, **vars(self), "topology": self.topology.to_dict()})
        )

    @classmethod
    def load(cls, path: Path) -> LabSettings:
        fields = json.loads(path.read_text())
        if fields.pop("version") != FORMAT_VERSION:
            raise LabError(f"the lab {path.parent.name} was started by another release of switchsum")
        return cls(**fields | {"topology": Topology.from_dict(fields["topology"])})


def _check_clock(options: LabOptions) -> None:
    if options.clock == "virtual":
        if options.switch == "bmv2" or options.offloads:
            what = "offloads are the kernel's" if options.offloads else "BMv2 follows the wall clock"
            raise LabUsageError(f"the virtual clock runs the embedded switch alone: {what}")
        return
    for name in ("host_delay_us", "host_jitter", "coalesce_us"):
        if getattr(options, name) != LabOptions.declared()[name].default:
            raise LabUsageError(f"{name} models a host on the virtual clock; real hosts take their own time")


def choose_switch(switch: str) -> str:
    if switch == "auto":
        return "bmv2" if shutil.which(BMV2) else "embedded"
    if switch == "bmv2" and not shutil.which(BMV2):
        raise LabError(f"{BMV2} is not on PATH; install BMv2, or use the embedded switch")
    return switch


def _choose_offloads(wanted: bool | None, topology: Topology, switch: str, *, capturing: bool) -> bool:
    if wanted is False:
        return False
    if switch != "embedded":
        reason: str | None = "BMv2 reads single frames only"
    else:
        reason = "a capture would show trains, not frames" if capturing else obstacle()
    if wanted and reason:
        raise LabUsageError(f"this lab cannot have offloads: {reason}")
    return wanted or (not reason and worthwhile(topology))


def prepare_program(directory: PathLike | None) -> p4src.Program:
    """The compiled program. A user's copy is compiled when stale; the built-in one never is."""
    folder = None if directory is None else Path(directory)
    try:
        return p4src.load(folder)
    except p4src.StaleProgramError:
        if folder is None or not shutil.which(p4src.program.COMPILER):
            raise
    return p4src.compile_program(folder)


def check_embedded(program: p4src.Program) -> None:
    """Compile the program for the embedded switch now, so that a refusal comes before anything starts."""
    from switchsum import softswitch  # Commands that only talk to a lab never need it.

    try:
        softswitch.check(program.json_path)
    except softswitch.SwitchError as error:
        kind = LabUsageError if isinstance(error, softswitch.ProgramError) else LabError
        raise kind(str(error)) from None


def interface_name(node: str, port: int) -> str:
    """Mininet's name for a port, with a long node name hashed down to what Linux allows."""
    if len(f"{node}-eth{port}") > MAX_INTERFACE_NAME:
        node = f"{node[:2]}{zlib.crc32(node.encode()) & 0xFFFFFF:06x}"
    return f"{node}-eth{port}"
