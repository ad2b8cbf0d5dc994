"""Runs a job in Ray Train workers."""

import dataclasses
import shutil
import threading
from concurrent.futures import Future

import ray.train
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.execution.callback import RayTrainCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from actors.trainer.job import Job
from runtime.imports import without_collections


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[RayTrainCallback]:
        """Groups come from Rollouts, so Ray Data's process and its imports would go unused."""
        return [
            callback
            for callback in super()._create_default_callbacks()
            if not isinstance(callback, DatasetsCallback)
        ]


def launch(job: Job, name: str) -> Future[None]:
    """Returns at once. The future ends with the job, or with the error that a worker raised."""
    job = _with_refit_folder(job)
    # TorchTrainer would open its rendezvous port on every interface; `World` binds its own.
    trainer = _Trainer(
        lambda: _work(job),
        scaling_config=ray.train.ScalingConfig(
            num_workers=job.settings.train.parallel.ranks,
            use_gpu=job.device == "cuda",
            # CPU ranks share the cores with everything else, so they must not wait for free ones.
            resources_per_worker={"GPU": 1} if job.device == "cuda" else {"CPU": 0.01},
        ),
        run_config=ray.train.RunConfig(name=name, storage_path=str(job.settings.output / ".ray")),
    )
    ended: Future[None] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    # Off the main thread, Ray Train leaves Ctrl-C to the caller.
    threading.Thread(target=fit, name="fit", daemon=True).start()
    return ended


def _with_refit_folder(job: Job) -> Job:
    settings, default = job.settings, job.settings.output / ".refit"
    shutil.rmtree(default, ignore_errors=True)  # What a killed run left.
    refit = settings.refit.model_copy(update={"folder": settings.refit.folder or default})
    return dataclasses.replace(job, settings=settings.model_copy(update={"refit": refit}))


def _work(job: Job) -> None:
    with without_collections():
        from actors.trainer.worker import work

    work(job)
