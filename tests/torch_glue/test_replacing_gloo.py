"""Scripts that ask for Gloo, and what the user is told of the bytes that go around the switches."""

import importlib.util
import json
import re
import sys

import pytest

from support.labs import REPOSITORY, python
from switchsum.cli.tenant import reporting_share
from switchsum.lab.client.ranks import REPLACING_GLOO

pytestmark = [pytest.mark.full, pytest.mark.timeout(450)]

ASKS_FOR_GLOO = """
    import json, os, torch, torch.distributed as dist
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    alone = dist.group.WORLD.name()
    dist.destroy_process_group()
    dist.init_process_group()
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="cpu:gloo")]
    dist.new_group([0], backend="gloo")
    for group in groups:
        dist.all_reduce(values := torch.ones(1000), group=group)
    dist.monitored_barrier(dist.new_group(backend="gloo"))
    dist.all_to_all_single(torch.empty(20_000), torch.ones(20_000))
    dist.all_reduce(torch.ones(2000), dist.ReduceOp.MAX, groups[1])
    dist.barrier()  # Gloo aborts if Python exits while its threads still free that tensor.
    print(json.dumps([alone, values[0].item(), [[g.name(), dist.get_backend(g)] for g in groups]]))
"""


@pytest.fixture(scope="module")
def tenant(embedded_lab):
    with embedded_lab.temporary_tenant(2) as name:
        yield name


def test_only_the_flag_replaces_gloo_and_what_bypasses_the_switches_is_told(embedded_lab, tenant, capsys):
    runs, summaries = [], []
    for env in (REPLACING_GLOO, None):
        with reporting_share(embedded_lab, tenant, expected=True):
            runs.append(embedded_lab.run(tenant, python(ASKS_FOR_GLOO), env=env, timeout=200).check())
        summaries.append(capsys.readouterr().err)
    for replaced, plain in zip(runs[0].ranks, runs[1].ranks, strict=True):
        alone, value, groups = json.loads(plain.stdout)
        assert (alone, value) == ("gloo", 2) and {name for name, _ in groups} == {"gloo"}
        assert "switchsum" not in plain.stderr
        assert json.loads(replaced.stdout) == ["gloo", 2, [["switchsum", asked] for _, asked in groups]]
        left, warning = re.findall("switchsum: .*", replaced.stderr)
        assert "not replaced" in left and "rank 0 of 1" in left
        assert "88% of rank" in warning
        assert warning.endswith(": all_to_all_single(), 80,000 bytes; allreduce() with MAX, 8,000 bytes")
    assert "12.0% of the job's bytes went through the switches: 24,000 of 200,000." in summaries[0]
    assert "nothing went through the switches" in summaries[1]


def test_trainer_and_accelerate_reach_gloos_loss_through_the_switches(embedded_lab, tenant):
    for name in ("transformers", "accelerate"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    command = [sys.executable, REPOSITORY / "examples" / "train_hugging_face.py"]
    losses, summed = [], [embedded_lab.counters()["servers"][tenant]["summed_in_switches"]]
    for env in ({}, REPLACING_GLOO):
        result = embedded_lab.run(tenant, command, env={**env, "HF_HUB_OFFLINE": "1"}, timeout=200).check()
        losses.append([float(loss) for loss in re.findall(r"'s \w+ loss: (.+)", result.outputs[0])])
        summed.append(embedded_lab.counters()["servers"][tenant]["summed_in_switches"])
        assert "switchsum:" not in result.ranks[0].stderr
    print(losses, summed)
    assert len(losses[0]) == 2 and max(losses[0]) < 4.1  # Guessing gives ln 64, or 4.16.
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
    assert summed[0] == summed[1] and summed[2] - summed[1] >= 32  # At least one fragment in each step.
