import asyncio
import dataclasses
import functools
import os
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from deployments import apps
from deployments.client import call
from deployments.policy import Policy
from runtime.errors import NoWeightsError, RefitError
from runtime.processes import Child
from runtime.refit.negotiation import negotiate
from runtime.refit.protocol import Descriptor
from runtime.trajectory import Version
from tests.support.models import Reference, write_text
from tests.support.parts import FIRST, request_of, tensors_of
from tests.support.wiring import Driver, new_policy, spec_of

GPU = Descriptor("a", "GPU-0", "bfloat16", ("ipc", "nccl", "gloo"), "2.28.9", "0", "10.0.0.1")
CPU = Descriptor("a", "cpu", "bfloat16", ("shared-memory", "gloo"), address="10.0.0.1")
FAR = dataclasses.replace(GPU, host="b", device="GPU-9", address=None)
LAST = "model.norm.weight"


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("changed"), seed=1)


async def assert_serves(policy, folder, version):
    request = request_of(4, 5, 6, max_length=8)
    for sample in await policy.generate(request):
        expected = Reference(folder).logprobs(request.prompt.tokens, sample.actions, sample.mask)
        np.testing.assert_allclose(sample.logprobs, expected.detach(), atol=1e-4, rtol=0)
        assert (sample.versions == version).all()


def descendants(title, parent=None):
    found = psutil.Process(parent).children(recursive=True)
    return [p for p in found if title in " ".join(p.as_dict(["cmdline"])["cmdline"] or ())]


def test_a_replica_gets_the_best_route():
    ranks = [GPU, dataclasses.replace(GPU, device="GPU-1")]

    def route(*arguments, **options):
        found = negotiate(*arguments, "replica", **options)
        return found.transport, found.rank

    assert route(ranks, ranks[1]) == ("ipc", 1)
    assert [route(ranks, FAR, turn=turn) for turn in (0, 1)] == [("nccl", 0), ("nccl", 1)]
    assert route(ranks, GPU, wanted="nccl") == ("nccl", 1)
    assert route([CPU], CPU) == ("shared-memory", 0)
    assert route([CPU], dataclasses.replace(CPU, host="b")) == ("gloo", 0)


@pytest.mark.parametrize(
    ("trainer", "difference", "wanted", "message"),
    [
        (GPU, {"protocol": 3}, None, "protocol 3 and the trainer 2. Start both"),
        (GPU, {"dtype": "float32"}, None, "dtype float32 and the trainer bfloat16. Set"),
        (CPU, {}, None, "backend nccl and the trainer gloo. Run both"),
        (GPU, {"nccl_version": "2.27.5"}, None, "version 2.27.5 and the trainer 2.28.9. Install"),
        (GPU, {"cumem": "default"}, None, "mode default and the trainer 0. .*CUMEM_ENABLE=0"),
        (GPU, {"cumem": None}, "nccl", "Declare them as engine.nccl_version"),
        (GPU, {}, "ipc", "shares no device"),
        (GPU, {}, "none", "cannot use refit.transport=none"),
        (dataclasses.replace(GPU, address="127.0.0.1"), {"address": "far"}, None, "only on 127"),
    ],
)
def test_a_mismatch_is_refused_with_both_values_and_the_fix(trainer, difference, wanted, message):
    with pytest.raises(RefitError, match=message):
        negotiate([trainer], dataclasses.replace(FAR, **difference), "replica", wanted)


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.nrom.weight", "no tensor named model.nrom.weight"), (None, f"{LAST} was never sent")],
)
async def test_a_wrong_or_missing_name_fails_the_refit_and_publishes_nothing(models, name, message):
    policy = new_policy(models["qwen3"])
    driver = Driver(models["qwen3"], policy)
    await driver.publish(FIRST)
    tensor = driver.tensors.pop(LAST)
    driver.tensors |= {name: tensor} if name else {}
    with pytest.raises(RefitError, match=message):
        await driver.publish(Version(0, 1))
    assert driver.published == [FIRST]
    waiting = asyncio.create_task(policy.generate(request_of(4)))
    await driver.close()
    with pytest.raises(NoWeightsError):
        await waiting


@pytest.mark.slow
async def test_a_collective_refit_outlasts_a_lost_replica_and_a_killed_driver(models, changed):
    base = models["qwen3"]
    policy = new_policy(base)
    driver = Driver(base, policy, transport="gloo")
    await driver.publish(FIRST)
    first = descendants("relay import")
    driver.tensors = tensors_of(changed)
    await driver.publish(Version(0, 1))
    await assert_serves(policy, changed, Version(0, 1))
    assert descendants("relay import") == first and len(first) == 2
    listening = [c for p in first for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

    replacement = new_policy(base)
    with pytest.raises(NoWeightsError):
        await replacement.generate(request_of(4))

    def replace(name):
        if name == LAST:
            driver.handles["policy-0"].target = replacement

    driver.before_tensor, driver.tensors = replace, tensors_of(base)
    await driver.publish(Version(0, 2))
    await assert_serves(replacement, base, Version(0, 2))
    await policy.forget()

    def stall(name):
        if driver.sync._loading:
            raise SystemError

    # The replica is left waiting for a bucket from a sender that is neither sending nor gone.
    driver.before_tensor, driver.refit._outlets.send = stall, lambda bucket: None
    with pytest.raises(SystemError):
        await driver.publish(Version(0, 3))
    successor = Driver(changed, replacement, transport="gloo")
    await successor.publish(Version(1, 0))
    await assert_serves(replacement, changed, Version(1, 0))
    with pytest.raises(RefitError, match="the gloo transfer failed"):
        await driver.sync.commit(Version(0, 3))
    driver.abandon()
    await successor.close()
    assert not descendants("relay import")


def test_a_child_and_its_children_die_with_a_parent_that_is_killed(tmp_path):
    script = (
        "import os, time; from runtime.processes import Child\n"
        f"Child(['sh', '-c', 'sleep 300 & echo $$ $! >{tmp_path}/ids; wait'], os.environ)\n"
        "time.sleep(300)"
    )
    parent = Child([sys.executable, "-c", script], os.environ)
    while not (ids := (tmp_path / "ids").exists() and (tmp_path / "ids").read_text().split()):
        assert parent.is_alive
    orphans = [psutil.Process(int(pid)) for pid in ids]
    psutil.Process(parent.pid).kill()
    _, left = psutil.wait_procs(orphans, timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    parent.kill()


async def test_a_replica_killed_during_a_refit_is_replaced_and_refitted(cluster, models, changed):
    base, name = models["qwen3"], "killed-in-refit"
    apps.start_serve()
    app = apps.App(Policy, (spec_of(base), {}), "Policy")
    await asyncio.to_thread(apps.deploy, {name: (app, {"num_cpus": 0})})
    await asyncio.to_thread(apps.wait_until_placed, [name], 300)
    handles = {name: apps.handle_of(name)}
    driver = Driver(base, transport="gloo")
    driver.handles = handles
    await driver.publish(FIRST)
    (replica,) = descendants(f"Replica:{name}")
    (relay,) = descendants("relay import", replica.pid)

    def kill(_):
        if driver.sync._loading:
            replica.kill()
            driver.before_tensor = lambda _: None

    driver.before_tensor, driver.tensors = kill, tensors_of(changed)
    await driver.publish(Version(0, 1))
    replacement = SimpleNamespace(generate=functools.partial(call, handles[name], "generate"))
    await assert_serves(replacement, changed, Version(0, 1))
    assert not relay.is_running() or relay.status() == psutil.STATUS_ZOMBIE
    await driver.close()
    await asyncio.to_thread(apps.remove, [name])
