"""Keeps the switches, the controller and one server a tenant running."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from switchsum.controller.client import QUICK_READ_S, Client
from switchsum.controller.errors import ControllerError
from switchsum.controller.plan.options import FabricOptions, flag
from switchsum.hostlib.description import JobDescription
from switchsum.hostlib.errors import JobError
from switchsum.lab.daemon import switches
from switchsum.lab.daemon.network import LabNetwork
from switchsum.lab.daemon.service import SupervisedProcess, listens
from switchsum.lab.directory import LabDirectory
from switchsum.lab.errors import LabError, LabTimeoutError, LabUsageError
from switchsum.lab.options import LabSettings, prepare_program

TICK_S = 0.1
POLL_S = 0.02
START_TIMEOUT_S = 240
RESTART_TIMEOUT_S = 90
RETIREMENT_S = 3.0  # An evicted tenant's server gets this long to tell its ranks.
SERVER_PREFIX = "server:"

log = logging.getLogger(__name__)


@dataclass
class TenantServer:
    job: JobDescription
    service: SupervisedProcess
    retired_at: float = 0.0


class Supervisor:
    def __init__(self, settings: LabSettings, directory: LabDirectory, network: LabNetwork) -> None:
        self.lock = threading.RLock()
        self.client = Client(directory.state, read_timeout_s=QUICK_READ_S)
        self.servers: dict[str, TenantServer] = {}
        self.port_limit_bytes = switches.LONGEST_QUEUE_BYTES  # Of BMv2's ports.
        self._is_bmv2 = settings.switch == "bmv2"
        self._directory, self._network = directory, network
        self._retired: list[TenantServer] = []
        self._jobs: dict[Path, tuple[tuple[int, int], JobDescription]] = {}
        self.switches = {
            switch.name: SupervisedProcess(
                f"the switch {switch.name}",
                switches.command(
                    settings.switch,
                    switch,
                    index,
                    network.ports(switch.name),
                    directory.path,
                    settings.offloads,
                    settings.seed,
                    directory.ports(switch.name),
                ),
                directory.log(f"switch-{switch.name}"),
                partial(self._switch_is_up, index),
            )
            for index, switch in enumerate(settings.topology.switches)
        }
        self.controller = SupervisedProcess(
            "the controller",
            _controller_command(settings, directory),
            directory.log("controller"),
            lambda _: self._controller_is_up(),
        )

    def start_switches(self) -> None:
        for service in self.switches.values():
            service.start()
        self._await(list(self.switches.values()), START_TIMEOUT_S)

    def start_controller(self) -> None:
        self.controller.start()
        self._await([*self.switches.values(), self.controller], START_TIMEOUT_S)
        self._await_fabric(lambda status: all(s["connected"] for s in status["switches"].values()))
        threading.Thread(target=self._supervise, daemon=True).start()

    def job_file(self, tenant: str) -> str:
        with self.lock:
            files = {job.tenant: path for path, job in self._read_jobs().items()}
        if tenant not in files:
            known = ", ".join(sorted(files)) or "none"
            raise LabUsageError(f"there is no tenant named {tenant!r}; the lab has {known}")
        return str(files[tenant])

    def start_server(self, tenant: str) -> str:
        """Start a tenant's server without waiting for the next tick, and return its job file."""
        while True:
            with self.lock:
                job_file = self.job_file(tenant)
                self._sync_servers()
                if tenant in self.servers and not self._must_wait(self.servers[tenant]):
                    return job_file
            time.sleep(POLL_S)  # At most RETIREMENT_S.

    def kill(self, node: str) -> None:
        with self.lock:
            self._find(node).kill()

    def restart(self, node: str) -> None:
        with self.lock:
            service = self._find(node)
        before = self._times_programmed(node)
        with self.lock:
            service.kill()
            service.start()
        self._await([service], RESTART_TIMEOUT_S)
        if before is not None:
            self._await_fabric(
                lambda status: (
                    status["switches"][node]["connected"] and status["switches"][node]["programmed"] > before
                )
            )

    def _find(self, node: str) -> SupervisedProcess:
        self._sync_servers()
        named = {SERVER_PREFIX + name: server.service for name, server in self.servers.items()}
        named |= self.switches | {"controller": self.controller}
        if found := named.get(node) or named.get(SERVER_PREFIX + node):
            return found
        raise LabUsageError(f"the lab runs nothing named {node!r}; it has {', '.join(sorted(named))}")

    def _times_programmed(self, node: str) -> int | None:
        with contextlib.suppress(ControllerError):
            if node in self.switches:
                return self.client.status()["switches"][node]["programmed"]
        return None

    def _switch_is_up(self, index: int, pid: int) -> bool:
        if not listens(pid, switches.grpc_port(index)):
            return False
        if self._is_bmv2:
            self.port_limit_bytes = min(self.port_limit_bytes, switches.widen_send_buffers(pid))
        return True

    def _controller_is_up(self) -> bool:
        try:
            Client(self._directory.state, timeout_s=0.5).status()
        except ControllerError:
            return False
        return True

    def _await(self, services: list[SupervisedProcess], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            with self.lock:
                for service in services:
                    if not service.running:
                        raise service.death(usage_status=2 if service is self.controller else None)
                late = next((service for service in services if not service.look()), None)
            if late is None:
                return
            if time.monotonic() > deadline:
                raise LabTimeoutError(f"{late.title} did not come up in {timeout_s:g} s:\n{late.output()}")
            time.sleep(POLL_S)

    def _await_fabric(self, wanted: Callable[[dict], bool]) -> None:
        deadline = time.monotonic() + RESTART_TIMEOUT_S
        while time.monotonic() < deadline:
            with contextlib.suppress(ControllerError):
                if wanted(self.client.status()):
                    return
            time.sleep(POLL_S)
        raise LabTimeoutError(f"the controller did not program the switches:\n{self.controller.output()}")

    def _supervise(self) -> None:
        while True:
            time.sleep(TICK_S)
            with self.lock:
                for step in (
                    *(s.keep_alive for s in self.switches.values()),
                    self.controller.keep_alive,
                    self._sync_servers,
                ):
                    try:
                        step()
                    except (LabError, OSError) as error:
                        log.error("%s", error)

    def _sync_servers(self) -> None:
        """Follow the job descriptions, so that a tenant admitted by any client gets its server."""
        jobs = self._read_jobs()
        admissions = {job.admission for job in jobs.values()}
        for name, server in list(self.servers.items()):
            if server.job.admission not in admissions:
                server.retired_at = time.monotonic()
                self._retired.append(self.servers.pop(name))
        for server in list(self._retired):
            # One that never came up has no ranks to tell, and might yet read its successor's description.
            serving = server.service.ready and server.service.running
            if not serving or time.monotonic() > server.retired_at + RETIREMENT_S:
                server.service.kill()
                self._retired.remove(server)
                with contextlib.suppress(OSError):
                    if not server.service.log.stat().st_size:  # Or a busy lab collects empty files.
                        server.service.log.unlink()
        for path, job in jobs.items():
            if job.tenant not in self.servers:
                self.servers[job.tenant] = TenantServer(job, self._server_service(job, path))
        for server in self.servers.values():
            if not self._must_wait(server):
                server.service.keep_alive()

    def _must_wait(self, server: TenantServer) -> bool:
        """Whether the last owner of this server's ports has yet to leave them."""
        return any(old.job.tenant_id == server.job.tenant_id for old in self._retired)

    def _server_service(self, job: JobDescription, path: Path) -> SupervisedProcess:
        return SupervisedProcess(
            f"the server of {job.tenant}",
            [sys.executable, "-P", "-m", "switchsum.hostlib.server", str(path)],
            self._directory.log(f"server-{job.tenant}-{job.admission[:8]}"),
            lambda pid: listens(pid, job.server_port),
            partial(self._network.inside, job.server.host),
        )

    def _read_jobs(self) -> dict[Path, JobDescription]:
        folder = self._directory.state / "jobs"
        # A tenant's name has no dot, so a second one marks a report or a file that is being written.
        paths = [
            folder / name for name in os.listdir(folder) if name.count(".") == 1 and name.endswith(".json")
        ]
        known, self._jobs = self._jobs, {}
        for path in paths:
            with contextlib.suppress(OSError, JobError):  # Just evicted.
                found = os.stat(path)
                stamp = (found.st_ino, found.st_mtime_ns)
                unchanged = path in known and known[path][0] == stamp
                self._jobs[path] = known[path] if unchanged else (stamp, JobDescription.load(path))
        return {path: job for path, (_, job) in self._jobs.items()}


def _controller_command(settings: LabSettings, directory: LabDirectory) -> list[str]:
    topology_file = directory.path / "topology.json"  # It carries each link's rate and loss.
    topology_file.write_text(json.dumps(settings.topology.to_dict()))
    words = [sys.executable, "-P", "-m", "switchsum.controller", str(topology_file)]
    words.append(f"--state={directory.state}")
    given = FabricOptions.given_in(settings, [] if settings.program_seeds_loss() else ["seed"])
    has_table = prepare_program(settings.program).expedites_acks
    given["ack_priority"] = settings.ack_queue(has_table, has_queues=settings.switch != "bmv2")
    words += [f"{flag(name)}={value}" for name, value in given.items()]
    for index, switch in enumerate(settings.topology.switches):
        words.append(f"--grpc={switch.name}={switches.grpc_address(index)}")
    return words
