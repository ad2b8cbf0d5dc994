"""The commands, as functions. Each takes a recipe and `key=value` overrides."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from antiphon.recipes import find_recipe
from runtime.config.run import Settings
from runtime.config.train import SftSettings
from runtime.recipe import load_recipe


def _settings(recipe: str | Path, overrides: tuple[str, ...]) -> Settings:
    return load_recipe(find_recipe(recipe), overrides)


def train(recipe: str | Path, *overrides: str) -> Path:
    """Trains, or resumes, and returns the run folder."""
    settings = _settings(recipe, overrides)
    from antiphon import progress, run

    if settings.about:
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
    from antiphon.prepare import check_inputs
    from placement.cluster import all_gpus
    from placement.plan import make_plan

    inputs, gpus = check_inputs(settings), all_gpus()
    plan = make_plan(settings, has_gpus=any(gpus.values()))
    report: dict[str, Any] = {
        "prompts": len(inputs.prompts),
        "first_prompt": inputs.prompts.rows[0]["prompt"],
        "longest_prompt_tokens": inputs.prompts.longest,
        "held_out_prompts": len(inputs.held_out or ()),
        **inputs.backend.describe(settings, inputs.longest_prompt, plan.device),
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
) -> int:
    """Writes a checkpoint in the format that the model came in, and returns its step."""
    from runtime import export

    return export.export(Path(run), Path(destination), checkpoint, adapter, standalone)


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
