import psutil
import torch

from runtime.threads import in_thread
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
