"""What runs inside each Ray Train worker."""

import gc

import ray
import torch

from actors.trainer.job import Job
from actors.trainer.world import World
from placement.plan import Seat
from runtime.devices import compute_dtype, gpu_uuid
from runtime.errors import TrainingError


def work(job: Job) -> None:
    settings = job.settings
    timeout = max(settings.train.timeout, settings.refit.start_timeout)
    world = World(job.device, timeout, deterministic=settings.deterministic)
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
    from actors.trainer.loop import Loop
    from actors.trainer.warm_start import warm_start
    from runtime.families import load_family
    from runtime.families.checkpoint import random_weights, stored_weights
    from runtime.storage.run_folder import RunFolder
    from runtime.training.layout import check_layout
    from runtime.training.trainer import Trainer, TrainerSpec, start_megatron

    settings, folder = job.settings, RunFolder(job.settings.output)
    train = settings.train
    family = load_family(settings.model.path, weights=not settings.model.random_weights)
    check_layout(family.backbone, train.parallel)
    start_megatron(world.device, train.parallel, world.timeout)
    dtype = compute_dtype(settings.model, job.device)
    spec = TrainerSpec(family, world.device, dtype, train.tokens_per_microbatch, train.recompute)
    if settings.model.random_weights:
        # A resume draws a frozen base again, maybe on another device, whose generator differs.
        is_frozen = train.lora or settings.objective.kl
        start = random_weights(settings.seed, torch.device("cpu") if is_frozen else world.device)
    else:
        start = stored_weights(family, family.folder)
    if settings.sft:
        if job.demonstrations:
            trainer = Trainer(spec, start, settings.sft, settings.sft.steps)
            warm_start(world, trainer, settings.sft, job.demonstrations, settings.seed, folder)
            del trainer
            gc.collect()
        start = stored_weights(family, folder.warm_start)
    if job.reinforcement:
        keep_reference = settings.objective.kl > 0
        trainer = Trainer(
            spec, start, train, settings.steps, keep_reference=keep_reference, lora=train.lora
        )
        if restored := job.reinforcement.start.step:
            trainer.load(folder.checkpoint(restored), restored)
        Loop(world, trainer, settings, job.reinforcement).run()
