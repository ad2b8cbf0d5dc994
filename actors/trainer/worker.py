"""What runs inside each Ray Train worker."""

import gc

import ray
import torch

from actors.trainer.job import Job
from actors.trainer.world import World
from placement.plan import Seat
from runtime.devices import gpu_uuid
from runtime.errors import TrainingError
from runtime.imports import freeze_libraries, without_collections


def work(job: Job) -> None:
    settings = job.settings
    world = World(job.device, settings)
    if job.reinforcement:
        seat = Seat(ray.get_runtime_context().get_node_id(), gpu_uuid(world.device))
        world.ask(job.reinforcement.weight_sync.take_seats, world.gather(seat))
    try:
        _train(job, world)
    except torch.OutOfMemoryError:
        raise TrainingError(
            "the trainer ran out of GPU memory. Lower train.tokens_per_microbatch (now "
            f"{settings.train.tokens_per_microbatch}) or engine.cache_tokens, or set "
            "train.recompute=true."
        ) from None


def _train(job: Job, world: World) -> None:
    # These take seconds to import, and the replicas start only once the seats are known.
    settings, folder = job.settings, job.folder
    with without_collections():
        from actors.trainer.loop import Loop
        from runtime.backends import load_backend

        backend = load_backend(settings.model)
        backend.join(settings, world.device, world.timeout)
        freeze_libraries()
    if settings.sft and job.demonstrations:
        from actors.trainer.warm_start import warm_start

        supervised = backend.supervised_trainer(settings, world.device)
        warm_start(world, supervised, settings.sft, job.demonstrations, settings.seed, folder)
        del supervised
        gc.collect()
    if job.reinforcement:
        trainer = backend.trainer(settings, world.device)
        if restored := job.reinforcement.start.step:
            trainer.load(folder.checkpoint(restored), restored)
        Loop(world, trainer, settings, folder, job.reinforcement).run()
