"""The commands, as functions. Each takes a recipe and `key=value` overrides."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from antiphon.recipes import find_recipe
from runtime.config.run import Settings
from runtime.config.train import SftSettings
from runtime.errors import SettingsError
from runtime.imports import without_collections
from runtime.recipe import load_recipe


def _settings(recipe: str | Path, overrides: tuple[str, ...]) -> Settings:
    return load_recipe(find_recipe(recipe), overrides)


def train(recipe: str | Path, *overrides: str) -> Path:
    """Trains, or resumes, and returns the run folder."""
    settings = _settings(recipe, overrides)
    with without_collections():
        from antiphon import progress, run

    is_another_task = any(key.startswith(("data.train", "rewards", "model")) for key in overrides)
    if settings.about and not is_another_task:
        progress.say(settings.about.strip())
    run.train(settings)
    return settings.output


def sft(recipe: str | Path, *overrides: str) -> Path:
    """Runs only the supervised warm start, and returns the folder of the model that it made."""
    settings = _settings(recipe, overrides)
    from antiphon import run
    from runtime.storage.run_folder import RunFolder

    run.sft(
        settings.model_copy(update={"sft": settings.sft or SftSettings(data=settings.data.train)})
    )
    return RunFolder(settings.output).warm_start


def check(recipe: str | Path, *overrides: str) -> dict[str, Any]:
    """Validates settings, data and placement, loading no weights."""
    settings = _settings(recipe, overrides)
    from antiphon.prepare import check_inputs, longest_prompt
    from placement.cluster import all_gpus
    from placement.plan import make_plan

    inputs, gpus = check_inputs(settings), all_gpus()
    plan = make_plan(settings, has_gpus=any(gpus.values()))
    longest = longest_prompt(settings, inputs.backend, inputs.prompts, inputs.held_out)
    report: dict[str, Any] = {
        "prompts": len(inputs.prompts),
        "first_prompt": inputs.prompts.rows[0]["prompt"],
        "longest_prompt_tokens": longest,
        "held_out_prompts": len(inputs.held_out or ()),
        **inputs.backend.describe(settings, longest, plan.device),
        "placement": plan.describe(),
    }
    # With no GPU in sight, a GPU recipe is being checked for a cluster elsewhere.
    if plan.device == "cpu" or any(gpus.values()):
        plan.check_fit(gpus)
    return report


def export(
    run: str | Path,
    destination: str | Path,
    checkpoint: Literal["best", "last"] | int = "best",
    *,
    adapter: bool = False,
    standalone: bool = False,
    trust: bool = False,
) -> int:
    """Writes a checkpoint in the format that the model came in, and returns its step."""
    from runtime import export

    return export.export(Path(run), Path(destination), checkpoint, adapter, standalone, trust)


def evaluate(
    run: str | Path,
    *overrides: str,
    checkpoint: Literal["best", "last"] | int = "best",
    recipe: str | Path | None = None,
    output: str | Path | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Compares a run's checkpoint, or an export, with the model that training started from."""
    with without_collections():
        from antiphon.judging import judge
        from runtime.export import origin_of
        from runtime.storage.run_folder import RunFolder

    origin = origin_of(Path(run))
    if origin and checkpoint not in ("best", origin.step):
        raise SettingsError(f"{run} is an export of step {origin.step}; drop --checkpoint")
    folder = RunFolder((origin.run if origin else Path(run)).absolute())
    is_gone = origin and not folder.path.exists()
    if is_gone and not recipe:
        raise SettingsError(f"{run} came from {folder.path}, which is gone. Pass --recipe.")
    stored = None if is_gone else folder.settings()
    if stored and not recipe and not trust:
        folder.refuse_strangers([*stored.code, *stored.named("url")])
    settings = _settings(recipe or folder.path / "config.yaml", overrides)
    own: dict[str, Any] = {"output": folder.path}
    if stored:  # These say what the checkpoint's tensors mean.
        own |= {"train": stored.train, "sft": stored.sft}
    model = origin or checkpoint
    return judge(settings.model_copy(update=own), model, Path(output) if output else None)


def serve_up(recipe: str | Path, *overrides: str) -> dict[str, Any]:
    """Starts the recipe's engines and reward models as named apps, which later runs reuse."""
    settings = _settings(recipe, overrides)
    from antiphon import serving

    return serving.up(settings)


def serve_status() -> dict[str, Any]:
    """Describes the named apps and their replicas."""
    from antiphon import serving

    return serving.status()


def serve_down(name: str | None = None) -> list[str]:
    """Removes the apps served under `name`, or all of them. Returns those removed."""
    from antiphon import serving

    return serving.down(name)


def score(recipe: str | Path, file: str | Path, *overrides: str) -> Iterator[dict[str, Any]]:
    """Runs the recipe's rewards on ready-made rows, in this process. Yields a result a row."""
    from runtime.rewards.offline import score_file

    return score_file(_settings(recipe, overrides), Path(file))
