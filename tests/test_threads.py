import psutil
import pytest
import torch

from runtime.threads import in_thread
from tests.support.parts import DEVICE, new_engine
from tests.support.runs import wait_until


def threads_after_work():
    torch.set_num_threads(2)
    torch.ones(2**20).exp()
    return {thread.id for thread in psutil.Process().threads()}


async def test_work_in_a_thread_leaves_no_openmp_worker():
    ours = torch.get_num_threads()
    try:
        before = await in_thread(lambda: {thread.id for thread in psutil.Process().threads()})
        during = await in_thread(threads_after_work)
    finally:
        torch.set_num_threads(ours)
    assert during - before
    wait_until(lambda: (during - before) - {thread.id for thread in psutil.Process().threads()})


@pytest.mark.skipif(DEVICE.type != "cpu", reason="replicas on a GPU do not compute on the cores")
@pytest.mark.parametrize(("replicas", "threads"), [(1, 8), (2, 4), (10, 1)])
async def test_replicas_divide_the_cores_among_them(models, monkeypatch, replicas, threads):
    claimed = []
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(torch, "set_num_threads", claimed.append)
    await new_engine(models["qwen3"], replicas=replicas).close()
    assert claimed == [threads]
