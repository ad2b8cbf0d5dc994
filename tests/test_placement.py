import json
import tomllib
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from antiphon.recipes import find_recipe
from placement.plan import Seat, Spot, make_plan
from placement.sharing import refuse_disposable
from runtime.errors import SettingsError
from runtime.recipe import load_recipe

ROOT = Path(__file__).parents[1]


def plan_of(*overrides, has_gpus=True, serving=False):
    settings = load_recipe(find_recipe("speech"), overrides)
    return make_plan(settings, has_gpus=has_gpus, serving=serving)


def nodes(*gpus):
    return {f"node-{index}": count for index, count in enumerate(gpus)}


def test_by_default_only_the_trainer_reserves_gpus():
    plan = plan_of("train.parallel.data=2", "engine.replicas=2")
    assert [spot.beside for spot in plan.spots.values()] == [0, 1, 1] and plan.gpus == 2
    options = plan.spots["policy-1"].actor_options([Seat("a", "GPU-1"), Seat("b", "GPU-2")])
    assert (options["num_gpus"], options["label_selector"]) == (0, {"ray.io/node-id": "b"})
    assert options["runtime_env"]["env_vars"]["CUDA_VISIBLE_DEVICES"] == "GPU-2"


def test_served_apps_own_their_gpus_and_on_cpus_nobody_does():
    assert list(plan_of(serving=True).spots.values()) == [Spot(gpus=1), Spot(gpus=0.25)]
    assert plan_of("engine.gpus=2", "placement.reward_gpus=0.5", has_gpus=False).gpus == 0


@pytest.mark.parametrize(
    ("overrides", "fits", "too_small", "numbers"),
    [
        (["train.parallel.data=3"], (2, 1), (2, 0), "3 for the trainer. Free on each node: 2, 0"),
        (["engine.gpus=2"], (3,), (2, 1), "1 for the trainer, 2 for policy-0"),
        (["placement.reward_gpus=0.5"], (1.5,), (1.25,), "0.5 for reward-0"),
        (["placement.separate_nodes=true"], (1, 1), (2, 0), "1 for policy-0"),
        (["placement.separate_nodes=true", "device=cpu"], (0, 0), (0,), "has 1 in all"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused_with_the_numbers(overrides, fits, too_small, numbers):
    plan = plan_of(*overrides)
    plan.check_fit(nodes(*fits))
    with pytest.raises(SettingsError, match=numbers):
        plan.check_fit(nodes(*too_small))


def test_a_share_must_fit_on_one_gpu():
    rewards = ", ".join(f"{{kind: whisper, name: {name}}}" for name in "abc")
    plan = plan_of(f"rewards=[{rewards}]", "placement.reward_gpus=0.6")
    plan.check_fit(nodes(4))
    with pytest.raises(SettingsError, match=r"0\.6 for reward-2"):
        plan.check_fit(nodes(3))


def test_a_seated_trainer_needs_no_more_gpus():
    plan, seats = plan_of("engine.gpus=1"), [Seat("node-0", "GPU-1")]
    plan.check_fit(nodes(1), seats)
    with pytest.raises(SettingsError, match="not free: 1 for policy-0"):
        plan.check_fit(nodes(0), seats)


def test_output_in_a_jobs_working_folder_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="which Ray deletes"):
        refuse_disposable(tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/runs/text")


@pytest.mark.parametrize("file", ["cluster.yaml", "docs/cluster/aws.yaml"])
def test_a_cluster_file_fits_rays_schema_and_carries_all_that_installing_needs(file):
    cluster = yaml.safe_load((ROOT / file).read_text())
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(cluster, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(cluster | {"auth_mode": "password"}, schema)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {*packages, project["project"]["readme"], "pyproject.toml", "requirements.lock"}
    assert needed <= set(cluster["file_mounts"].values())
    assert all((ROOT / path).exists() for path in cluster["file_mounts"].values())

    start = set(cluster["head_start_ray_commands"][-1].split())
    assert {"RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL="} <= start
    assert "--dashboard-host=127.0.0.1" in start and cluster["auth_mode"] == "token"
