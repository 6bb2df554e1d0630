import dataclasses
import inspect

import pytest

from support.labs import REPOSITORY
from switchsum.cli import controller, up
from switchsum.controller.plan.fabric import Fabric
from switchsum.controller.plan.options import FabricOptions, flag
from switchsum.experiments.mix.file import LabTable
from switchsum.lab import Lab, LabError, LabUsageError
from switchsum.lab.directory import ROOT_VARIABLE
from switchsum.lab.options import LabOptions, interface_name
from switchsum.topologies import leaf_spine

PLAIN = leaf_spine(2, 1, 1)
TUNED = dataclasses.replace(
    PLAIN, link_mbit=50, uplink_mbit=70, links=(dataclasses.replace(PLAIN.links[0], mbit=5), *PLAIN.links[1:])
)


@pytest.mark.parametrize(
    ("topology", "options", "expected"),
    [
        (PLAIN, {}, (200, 200, 200)),
        (PLAIN, {"uplink_mbit": 0}, (200, 200, 0)),
        (TUNED, {}, (5, 50, 70)),
        (TUNED, {"link_mbit": 0}, (0, 0, 0)),
        (TUNED, {"link_mbit": 9, "uplink_mbit": 3}, (9, 9, 3)),
    ],
)
def test_an_option_wins_over_the_file_and_the_file_over_the_default(topology, options, expected):
    settled = Lab(topology, switch="embedded", **options).topology
    links = (("h1", "leaf1"), ("h2", "leaf2"), ("leaf1", "spine1"))
    assert tuple(settled.link(*ends).mbit for ends in links) == expected


@pytest.mark.parametrize(("loss", "expected"), [(None, [3, 0]), (0, [0, 0]), (1, [1, 1])])
def test_a_loss_of_zero_wins_over_the_file_like_any_other(loss, expected):
    lossy = dataclasses.replace(PLAIN, links=(dataclasses.replace(PLAIN.links[0], loss=3), *PLAIN.links[1:]))
    assert [link.loss for link in Lab(lossy, switch="embedded", loss=loss).topology.links[:2]] == expected


@pytest.mark.parametrize(
    "options", [{}, {"link_mbit": 0, "loss": 0}, {"link_mbit": 9, "uplink_mbit": 3, "loss": 1}]
)
def test_the_controller_alone_takes_options_in_the_labs_order(options):
    own = dataclasses.replace(TUNED, links=tuple(dataclasses.replace(k, mbit=5, loss=3) for k in TUNED.links))
    settled = Lab(own, switch="embedded", **options).topology.links
    states = Fabric.of(own, **options).links.values()
    assert [(state.mbit, state.loss) for state in states] == [(link.mbit, link.loss) for link in settled]


@pytest.mark.parametrize(
    ("switch", "options", "warned"),
    [
        ("bmv2", {"seed": 0, "loss": 1}, True),
        ("bmv2", {"seed": 0}, False),
        ("bmv2", {"loss": 1}, False),
        ("embedded", {"seed": 0, "loss": 1}, False),
    ],
)
def test_a_seed_that_cannot_reach_the_loss_says_so(switch, options, warned, tmp_path, monkeypatch, caplog):
    (tmp_path / "simple_switch_grpc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("switchsum.p4src.Program.seeds_loss", False)
    Lab(switch=switch, **options)
    assert ("does not reach the injected loss" in caplog.text) is warned


@pytest.mark.parametrize(
    ("given", "has_table", "has_queues", "queue"),
    [
        (None, True, True, 1),
        (None, True, False, 0),
        (None, False, True, 0),
        (0, True, True, 0),
        (3, True, False, 3),
    ],
)
def test_acknowledgements_get_a_queue_of_their_own_only_where_there_is_one(
    given, has_table, has_queues, queue
):
    assert LabOptions(ack_priority=given).ack_queue(has_table, has_queues) == queue


def test_a_priority_that_cannot_be_had_is_refused(tmp_path, monkeypatch):
    with pytest.raises(LabUsageError, match="table acknowledgements"):
        LabOptions(ack_priority=1).ack_queue(has_table=False, has_queues=True)
    (tmp_path / "simple_switch_grpc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LabUsageError, match="one queue a port"):
        Lab(PLAIN, ack_priority=1)


def test_auto_takes_bmv2_only_when_it_is_there(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (Lab().switch, Lab().link_mbit) == ("embedded", 200)
    with pytest.raises(LabError, match="simple_switch_grpc is not on PATH"):
        Lab(switch="bmv2")
    (tmp_path / "simple_switch_grpc").touch(0o755)
    assert (Lab().switch, Lab().link_mbit) == ("bmv2", 25)


@pytest.mark.parametrize(
    "options",
    [
        {"switch": "tofino"},
        {"link_mbit": -1},
        {"link_mbit": 1e-9},
        {"link_mbit": "fast"},
        {"uplink_mbit": float("inf")},
        {"loss": float("nan")},
        {"switch_slots": 10**6},
        {"hash_seed": 1.5},
        {"seed": -1},
        {"policy": None},
        {"pcap": 3},
        {"offloads": "on"},
    ],
)
def test_a_bad_setting_is_refused_by_name(options):
    with pytest.raises(LabUsageError, match=f"^{next(iter(options))} is "):
        Lab(**options)


@pytest.mark.parametrize("name", LabOptions.declared())
def test_an_option_is_a_keyword_a_flag_a_key_and_a_line_of_the_manual(name):
    def flags(command):
        return {word for parameter in command.params for word in parameter.opts}

    assert name in inspect.signature(Lab).parameters
    assert flag(name) in flags(up.command)
    assert (flag(name) in flags(controller.command)) == (name in FabricOptions.declared())
    assert (name in LabTable.model_fields) == (name not in ("seed", "program", "pcap"))
    assert f"| `{flag(name)} " in (REPOSITORY / "docs/commands.md").read_text()


@pytest.mark.parametrize("options", [{}, {"link_mbit": 9}, {"uplink_mbit": 3, "loss": 1}])
def test_the_controller_settles_a_labs_topology_to_itself(options):
    settled = Lab(TUNED, switch="embedded", **options).topology
    assert FabricOptions(**options).settle(settled) == settled


@pytest.mark.parametrize("name", ["", "../up", "a b", ".hidden", "x" * 49, "line\n"])
def test_an_odd_lab_name_is_refused(name):
    with pytest.raises(LabUsageError, match="cannot name a lab"):
        Lab(name=name)


def test_a_folder_too_deep_for_a_socket_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path / ("d" * 100)))
    with pytest.raises(LabUsageError, match="too long a path for a Unix socket"):
        Lab()


def test_a_folder_that_others_can_open_is_refused(tmp_path, monkeypatch):
    (tmp_path / "labs").mkdir()
    (tmp_path / "labs").chmod(0o777)
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path))
    with pytest.raises(LabError, match="only you can open"):
        Lab()


def test_interface_names_fit_and_differ():
    names = {interface_name(f"a-rather-long-switch-name-{n}", port) for n in range(80) for port in (1, 254)}
    assert len(names) == 160 and max(map(len, names)) == 15
