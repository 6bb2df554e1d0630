"""The options of a fabric, which the controller and a lab share, and how they outrank a topology file.

An option is one field. Its flag, its keyword of `Lab`, its key in a mix file and its check follow from that.
"""

# ruff: noqa: RUF009 (`option` returns a field)
from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from switchsum.controller.errors import BadRequest
from switchsum.p4src.layout import SLOTS
from switchsum.topologies.model import MAX_DELAY_MS, MAX_MBIT, MAX_MTU, MAX_QUEUE_KB, MIN_MTU, Link, Topology

DEFAULT_SLOTS = 1024
MIN_MBIT = 0.01  # Below this, the time that two frames take overflows tc's arithmetic.

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Domain:
    """The values that an option takes."""

    kind: type  # int, float, bool, str, or Path for a folder.
    metavar: str | None = None
    least: float = 0
    most: float = 0
    unit: str = ""
    choices: tuple[str, ...] = ()
    or_zero: bool = False  # 0 is taken too, though `least` is higher.

    def check(self, name: str, value: Any, error: type[Exception] = ValueError) -> Any:
        """Return the value, or raise `error`."""
        if self.choices:
            fits, expected = value in self.choices, f"{', '.join(self.choices[:-1])} or {self.choices[-1]}"
        elif self.kind is bool:
            fits, expected = isinstance(value, bool), "True, False or None"
        elif self.kind in (int, float):
            is_number = isinstance(value, (int, self.kind)) and not isinstance(value, bool)
            fits = is_number and ((self.or_zero and value == 0) or self.least <= value <= self.most)
            whole = "a whole number from " if self.kind is int else ""
            expected = f"{whole}{self.least} to {self.most} {self.unit}".rstrip()
        else:
            fits = isinstance(value, (str, os.PathLike) if self.kind is Path else str)
            expected = "a path" if self.kind is Path else "a string"
        if not fits:
            raise error(f"{name} is {value!r}; expected {expected}")
        return value


RATE = Domain(float, "R", MIN_MBIT, MAX_MBIT, "Mbit/s, or 0 for unshaped", or_zero=True)
PERCENT = Domain(float, "PERCENT", most=100, unit="percent")
DELAY = Domain(float, "D", most=MAX_DELAY_MS * 1000, unit="microseconds")
QUEUE = Domain(float, "KB", most=MAX_QUEUE_KB, unit="KB")
# What can change on a running link.
LINK_SETTINGS = {"mbit": RATE, "loss": PERCENT, "delay_us": DELAY, "queue_kb": QUEUE, "mark_kb": QUEUE}
SEED = Domain(int, "S", most=2**32 - 1)
FOLDER = Domain(Path, "DIR")


def option(domain: Domain, help_text: str, default: Any = None) -> Any:
    """A field that is an option. With no default, None means that the user did not give it."""
    return dataclasses.field(default=default, metadata={"domain": domain, "help": help_text})


@dataclass(frozen=True, kw_only=True)
class FabricOptions:
    error: ClassVar[type[Exception]] = BadRequest  # What a bad value raises.

    switch_slots: int | None = option(
        Domain(int, "N", most=SLOTS),
        f"Slots in each leaf: {DEFAULT_SLOTS} by default. 0 leaves all adding to the server.",
    )
    policy: str = option(
        Domain(str, "P"),
        "demand (the default), best-effort, static, atp, switchml, or file.py:Name.",
        "demand",
    )
    program: PathLike | None = option(FOLDER, "Run a changed copy of p4src/.")
    link_mbit: float | None = option(
        RATE, "Rate of every link. 0 is unshaped. A lab's default is 200, or 25 on BMv2."
    )
    uplink_mbit: float | None = option(RATE, "Rate between leaf and spine, over --link-mbit.")
    loss: float | None = option(PERCENT, "Loss in each direction of every link.")
    delay_us: float | None = option(DELAY, "Delay of every link, one way, in microseconds.")
    queue_kb: float | None = option(QUEUE, "Buffer of every switch port.")
    mark_kb: float | None = option(QUEUE, "Queue depth above which a switch port marks ECN.")
    ack_priority: int | None = option(
        Domain(int, "N", most=7),
        "The switch queue for TCP's acknowledgements and for control messages; data has 0. "
        "A lab's default is 1, or 0 on BMv2.",
    )
    mtu: int | None = option(Domain(int, "BYTES", MIN_MTU, MAX_MTU), "MTU of every link.")
    hash_seed: int = option(SEED, "Seed of the ECMP hash.", 0)
    seed: int | None = option(SEED, "Seed of the fabric's random draws, such as the injected loss.")

    def __post_init__(self) -> None:
        for name, field in self.declared().items():
            if (value := getattr(self, name)) is not None or field.default is not None:
                field.metadata["domain"].check(name, value, self.error)

    @classmethod
    def declared(cls, without: Collection[str] = ()) -> dict[str, dataclasses.Field[Any]]:
        """This class's options, by name."""
        return {f.name: f for f in dataclasses.fields(cls) if f.metadata and f.name not in without}

    @classmethod
    def given_in(cls, options: FabricOptions, without: Collection[str] = ()) -> dict[str, Any]:
        """Those of this class's options that have a value in `options`, which may be of a subclass."""
        return {name: v for name in cls.declared(without) if (v := getattr(options, name)) is not None}

    def slots(self, topology: Topology) -> int:
        return int(_first(self.switch_slots, topology.switch_slots, DEFAULT_SLOTS))

    def ack_queue(self, has_table: bool, has_queues: bool) -> int:
        """`ack_priority`, or else 1 if the program has the table for it and the switches a second queue."""
        if self.ack_priority and not has_table:
            raise self.error("--ack-priority needs the table acknowledgements, which --program lacks")
        return int(_first(self.ack_priority, has_queues and has_table))

    def settle(self, topology: Topology, default_mbit: float = 0) -> Topology:
        """The topology with every link's figures filled in. Settling it again changes nothing.

        An option wins over a link's own value in the file, and that over the file's general one.
        """
        general = _first(self.link_mbit, topology.link_mbit, default_mbit)
        upper = _first(self.uplink_mbit, self.link_mbit, topology.uplink_mbit, general)

        def settled(link: Link) -> Link:
            if topology.is_uplink(link):
                mbit = _first(self.uplink_mbit, self.link_mbit, link.mbit, upper)
            else:
                mbit = _first(self.link_mbit, link.mbit, general)
            return dataclasses.replace(
                link,
                mbit=mbit,
                loss=_first(self.loss, link.loss, 0),
                delay_ms=link.delay_ms if self.delay_us is None else self.delay_us / 1000,
                queue_kb=link.queue_kb if self.queue_kb is None else self.queue_kb,
                mark_kb=link.mark_kb if self.mark_kb is None else self.mark_kb,
            )

        links, mtu = tuple(map(settled, topology.links)), self.mtu or topology.mtu
        return dataclasses.replace(topology, links=links, mtu=mtu, link_mbit=general, uplink_mbit=upper)


def outranked_by(given: Collection[str]) -> set[str]:
    """The keys of an experiment or a mix file that these flags replace. `link_mbit` is of uplinks too."""
    return {*given, *(["uplink_mbit"] if "link_mbit" in given else [])}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _first(*values: float | None) -> float:
    return float(next(value for value in values if value is not None))
