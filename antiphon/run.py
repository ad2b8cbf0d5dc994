"""Claims a run folder, joins a cluster, and starts the run there as often as it takes."""

from concurrent.futures import wait
from contextlib import ExitStack
from pathlib import Path

from placement.cluster import cluster, free_gpus, has_gpus  # isort: skip (configures Ray first)


from actors.trainer.job import Job
from actors.trainer.launch import launch
from antiphon import prepare, serving
from antiphon.failures import explained
from antiphon.progress import follow, say
from antiphon.restarts import Restarts
from antiphon.start import Start, run_name
from deployments import apps
from placement.plan import make_plan
from placement.sharing import prove_shared, refuse_disposable
from runtime.config.run import Settings
from runtime.data.dataset import Dataset
from runtime.paths import exists
from runtime.storage.run_folder import RunFolder
from runtime.user_code import require_unedited, source_file


def train(settings: Settings) -> None:
    refuse_disposable(settings.output)
    settings = RunFolder(settings.output).adopt_warm_start(settings)
    inputs = prepare.check_inputs(settings)
    for reward in settings.all_rewards:
        reward.download()
    with explained(settings.output), ExitStack() as stack:
        supervised = inputs.demonstrations[0] if inputs.demonstrations else None
        folder = _claim(settings, stack, inputs.prompts, inputs.held_out, supervised)
        _set_aside_damaged(folder)
        if _is_finished(folder, settings):
            say(f"{folder.path} holds {folder.last_checkpoint} steps. Raise `steps` to go on.")
            return
        is_private = _join_cluster(settings, stack)
        restarts = Restarts(settings, folder, len(inputs.prompts))
        while not _is_finished(folder, settings):
            with restarts.after_a_death(), explained(settings.output), ExitStack() as own:
                of_start = folder.hand_over()
                if restarts.has_had_one:
                    require_unedited(inputs.code)
                    of_start.check_warm_start()
                    _set_aside_damaged(of_start)
                Start(settings, inputs, of_start, own).train(is_private=is_private)


def sft(settings: Settings) -> None:
    refuse_disposable(settings.output)
    backend = prepare.check_model(settings, download=False)
    demonstrations = prepare.check_demonstrations(settings, backend)
    with explained(settings.output), ExitStack() as stack:
        folder = _claim(settings, stack, demonstrations[0] if demonstrations else None)
        if not exists(folder.warm_start):
            folder.sft.cut_from(0)
            _join_cluster(settings, stack)
            plan = make_plan(settings, has_gpus=has_gpus())
            plan = plan.without(plan.spots)
            with serving.admission(plan, settings):
                plan.check_fit(free_gpus())
                job = Job(settings, folder, plan.device, demonstrations, None)
                ended = launch(job, run_name(settings))
                # Its first step shows that the trainer holds its GPUs.
                while plan.gpus and not folder.sft.last() and not wait([ended], 1).done:
                    pass
            follow(ended, settings, folder, warms_up=True)


def _claim(settings: Settings, stack: ExitStack, *datasets: Dataset | None) -> RunFolder:
    backend = prepare.check_model(settings, download=True)
    fingerprints = prepare.fingerprints(settings, backend, *datasets)
    folder = stack.enter_context(RunFolder(settings.output).claim(settings, fingerprints))
    backend.complete([data for data in datasets if data], settings)
    return folder


def _set_aside_damaged(folder: RunFolder) -> None:
    for remark in folder.checkpoints.set_aside_damaged():
        say(remark)


def _is_finished(folder: RunFolder, settings: Settings) -> bool:
    if folder.last_checkpoint != settings.steps or not settings.data.eval:
        return folder.last_checkpoint >= settings.steps
    return (folder.evaluations.last() or {}).get("step") == settings.steps


def _join_cluster(settings: Settings, stack: ExitStack) -> bool:
    is_private = stack.enter_context(cluster())
    if is_private:
        stack.callback(apps.disconnect)
    model, family = Path(settings.model.path), settings.model.family
    read_everywhere = [model, source_file(family) if family else None]
    prove_shared(settings.output, [path for path in read_everywhere if path and path.exists()])
    return is_private
