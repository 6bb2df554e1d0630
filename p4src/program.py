"""Compiles a folder of P4 source, and finds its compiled files while they match that source."""

from __future__ import annotations

import hashlib
import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).resolve().parent
COMPILER = "p4c-bm2-ss"
TOP_FILE = "switchsum.p4"
COMPILE_TIMEOUT_S = 600
STAMP_VERSION = 1

_JSON = "switchsum.json"
_P4INFO = "switchsum.p4info.txtpb"
_STAMP = "stamp.json"
# p4c knows the suffix .txtpb only from 1.2.4.8 on. With .txt it writes the same.
_ANY_P4C_P4INFO = "switchsum.p4info.txt"


class ProgramError(ValueError):
    """The program is missing, does not compile, or has compiled files that are stale."""


class StaleProgramError(ProgramError):
    """Compiling the source again would mend this."""


@dataclass(frozen=True)
class Program:
    """A compiled program: BMv2 JSON, P4Info as text, and a hash of the two."""

    json_path: Path
    p4info_path: Path
    digest: str

    @property
    def cookie(self) -> int:
        """What a switch that runs this program reports as its pipeline cookie."""
        return int(self.digest[:16], 16)

    @property
    def seeds_loss(self) -> bool:
        """Whether the controller can seed its injected loss. A user's copy may lack the actions."""
        p4info = self.p4info_path.read_bytes()
        return all(b'name: "%s_seeded"' % name in p4info for name in (b"attach", b"to_host"))

    @property
    def joins_peers(self) -> bool:
        """Whether it carries groups and the collectives that ranks finish. A user's copy may not."""
        return b'name: "audiences"' in self.p4info_path.read_bytes()

    @property
    def has_baselines(self) -> bool:
        return b'name: "baselines"' in self.p4info_path.read_bytes()

    @property
    def expedites_acks(self) -> bool:
        return b'name: "acknowledgements"' in self.p4info_path.read_bytes()

    @property
    def counts_marks(self) -> bool:
        """A copy without this counter is taken to run its virtual queue on the egress timestamp."""
        return b'name: "port_marks"' in self.p4info_path.read_bytes()


def load(directory: Path | str | None = None) -> Program:
    """The compiled files of `directory`, or of the built-in program."""
    source = _source_folder(directory)
    compiled = source / "compiled"
    remedy = "run `make p4`" if source == BUILT_IN else "compile it again"
    remedy += f", which needs {COMPILER} on PATH"
    try:
        stamp = json.loads((compiled / _STAMP).read_bytes())
        digest = _digest([compiled / _JSON, compiled / _P4INFO])
    except (OSError, ValueError):
        raise StaleProgramError(f"{compiled} lacks the compiled program: {remedy}") from None
    if stamp != _stamp(source, digest):
        raise StaleProgramError(f"the files in {compiled} are stale, since the P4 has changed: {remedy}")
    return Program(compiled / _JSON, compiled / _P4INFO, digest)


def compile_program(directory: Path | str | None = None) -> Program:
    """Run p4c on `directory` and replace its compiled files. A failure leaves the old ones."""
    source = _source_folder(directory)
    if shutil.which(COMPILER) is None:
        raise ProgramError(f"{COMPILER} is not on PATH; see https://github.com/p4lang/p4c#getting-started")
    with tempfile.TemporaryDirectory() as scratch:
        json_path, p4info_path = Path(scratch, _JSON), Path(scratch, _ANY_P4C_P4INFO)
        command = [COMPILER, TOP_FILE, "-o", str(json_path), "--p4runtime-files", str(p4info_path)]
        try:
            done = subprocess.run(
                command, cwd=source, capture_output=True, text=True, timeout=COMPILE_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise ProgramError(f"{COMPILER} took over {COMPILE_TIMEOUT_S} s on {source}") from None
        if done.returncode:
            raise ProgramError(f"{source / TOP_FILE} does not compile:\n{done.stderr.strip()}")
        pipeline = json.loads(json_path.read_bytes(), object_hook=_without_source)
        p4info = p4info_path.read_text()
    compiled = source / "compiled"
    try:
        compiled.mkdir(exist_ok=True)
        (compiled / _JSON).write_text(json.dumps(pipeline, separators=(",", ":")) + "\n")
        (compiled / _P4INFO).write_text(p4info)
        stamp = _stamp(source, _digest([compiled / _JSON, compiled / _P4INFO]))
        (compiled / _STAMP).write_text(json.dumps(stamp, indent=2) + "\n")
    except OSError as error:
        raise ProgramError(f"cannot write to {compiled}: {error.strerror}") from None
    return load(source)


def _source_folder(directory: Path | str | None) -> Path:
    source = BUILT_IN if directory is None else Path(directory).resolve()
    if not (source / TOP_FILE).is_file():
        raise ProgramError(f"{source} has no {TOP_FILE}; start from a copy of {BUILT_IN}")
    return source


def _without_source(node: dict[str, Any]) -> dict[str, Any]:
    """p4c records source text and the build machine's paths, which no switch needs."""
    node.pop("source_info", None)
    return node


def _stamp(source: Path, compiled_digest: str) -> dict[str, Any]:
    return {
        "version": STAMP_VERSION,
        "source": _digest(sorted(source.rglob("*.p4"))),
        "compiled": compiled_digest,
    }


def _digest(files: list[Path]) -> str:
    """A hash that survives a checkout with CRLF line ends."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.name.encode() + b"\0" + file.read_bytes().replace(b"\r\n", b"\n") + b"\0")
    return digest.hexdigest()
