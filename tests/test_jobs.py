"""Jobs, named serving and sharing, on a cluster of two nodes that outlives its drivers."""

import json
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import requests

from runtime.data import order
from tests.support.runs import alive, lines, wait_until, write_recipe
from tests.support.two_nodes import two_nodes

pytestmark = pytest.mark.cluster

SERVED = "antiphon-serve-default-policy-0"
# Ray starts one of each for the first job that needs it, and keeps it.
CLUSTER_WIDE = "_AutoscalingCoordinatorActor", "TrainStateActor", "ServeController"


@pytest.fixture(scope="module")
def nodes():
    with two_nodes() as started:
        yield started


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, models):
    """Writes one whose run is called `name`. A `held` run waits in step 2 for good."""

    def write(name, held=False, **sections):
        folder = tmp_path_factory.mktemp(name)
        if held:
            (folder / f"hold-{order.draw(0, 8, 4)[1]}").touch()
        sections |= {"output": str(folder / name), "device": "cpu", "train": {"lr": 0.05}}
        file = write_recipe(folder, models["qwen3"], reward="waits_while_held", **sections)
        return file, folder / name

    return write


@pytest.fixture(scope="module")
def served(nodes, recipe):
    """The replica of `serve up`, submitted as a job whose working folder holds the recipe."""
    file, _ = recipe("served")
    job = nodes.job(
        "submit", "--working-dir", file.parent, "--", "antiphon", "serve", "up", file.name
    )
    assert job.returncode == 0, job.stdout
    return replica_of(nodes, SERVED)


@pytest.fixture(scope="module")
def two_runs(nodes, recipe, served):
    """Both stand in step 2: a driver on the served policy, and a job with engines of its own."""
    (borrower, borrowed), (owner, owned) = recipe("borrower", True), recipe("owner", True)
    apart = "serve.name=unserved", "placement.separate_nodes=true", "refit.transport=gloo"
    with nodes.driver("train", borrower) as driver:
        nodes.job(
            "submit", "--no-wait", "--submission-id=owner", "--", "antiphon", "train", owner, *apart
        ).check_returncode()

        def both_are_held():
            assert driver.poll() is None
            assert nodes.get("api/jobs/owner")["status"] != "FAILED", nodes.job("logs", "owner")
            return len(lines(borrowed, "metrics")) == len(lines(owned, "metrics")) == 2

        wait_until(both_are_held, 400)
        yield SimpleNamespace(driver=driver, borrowed=borrowed, owned=owned)


def replica_of(nodes, app):
    (deployment,) = nodes.apps()[app]["deployments"].values()
    (replica,) = deployment["replicas"]
    return {key: replica[key] for key in ("pid", "node_id")}


def parts_of(nodes, run):
    """Returns a run's private apps, the processes of all that it started, and its Train worker."""
    apps = {name for name in nodes.apps() if name.startswith(f"antiphon-run-{run}-")}
    actors = nodes.actors()
    (job,) = {actor["job_id"] for actor in actors if actor["name"].startswith(f"run-{run}-")}
    own = [a for a in actors if a["job_id"] == job and a["class_name"] not in CLUSTER_WIDE]
    (worker,) = (actor for actor in own if actor["class_name"] == "RayTrainWorker")
    pids = [a["pid"] for a in own] + [replica_of(nodes, app)["pid"] for app in apps]
    return apps, list(map(psutil.Process, pids)), worker


def wait_until_gone(nodes, apps, processes):
    def left():
        return alive(processes) or apps & nodes.apps().keys()

    with suppress(AssertionError):
        wait_until(lambda: not left(), 60)
    assert not left()


def test_an_output_in_the_jobs_folder_is_refused(nodes, recipe):
    file, _ = recipe("disposable")
    train = "antiphon", "train", file.name, "output=runs/lost"
    job = nodes.job("submit", "--working-dir", file.parent, "--", *train)
    assert job.returncode == 1 and "inside the job's working folder" in job.stdout


def test_what_cannot_run_is_refused_and_takes_nothing(nodes, recipe):
    file, _ = recipe("refused")
    driver = nodes.python("-m", "tests.support.admission", file)
    assert driver.returncode == 0, driver.stderr
    seen = json.loads(driver.stdout)
    assert "the node 127.0.0.1 does not see the same output=" in seen["unseen output"]
    assert "1 for the trainer, 1 for policy-0. Free on each node: 1, 0." in seen["train"]
    assert "1 for policy-0, 1 for policy-1. Free on each node: 1, 0." in seen["serve"]
    assert seen["free after"] == [0, 1] and set(seen["apps after"]) <= {"tenant", SERVED}


def test_trainer_and_engine_run_on_different_nodes(nodes, two_runs):
    apps, _, worker = parts_of(nodes, "owner")
    (policy,) = (app for app in apps if app.endswith("policy-0"))
    assert replica_of(nodes, policy)["node_id"] != worker["node_id"]
    metrics = lines(two_runs.owned, "metrics")
    assert metrics[0]["grad_norm"] > 0 and metrics[1]["logprob_gap"] < 1e-4


def test_metrics_are_exported_behind_the_token_and_all_listens_on_loopback(nodes, two_runs):
    assert requests.get(f"{nodes.dashboard}/api/jobs/", timeout=60).status_code == 401
    reward = lines(two_runs.owned, "metrics")[-1]["reward"]
    wait_until(lambda: nodes.gauge("ray_antiphon_train_reward", "run-owner-") == [reward], 60)
    listening = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            listening |= {s.laddr.ip for s in process.net_connections() if s.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def test_a_served_policy_has_one_run_at_a_time(nodes, recipe, two_runs):
    second = nodes.antiphon("train", recipe("second")[0])
    assert second.returncode == 1
    assert "another run is training the policy served as 'default'" in second.stderr


def test_a_killed_or_stopped_run_leaves_nothing_and_spares_the_others(nodes, served, two_runs):
    killed_apps, killed, _ = parts_of(nodes, "borrower")
    stopped_apps, stopped, _ = parts_of(nodes, "owner")
    assert (len(killed_apps), len(stopped_apps)) == (1, 2)
    two_runs.driver.kill()
    wait_until_gone(nodes, killed_apps, killed)
    assert alive(stopped) == stopped and stopped_apps <= nodes.apps().keys()
    nodes.job("stop", "--no-wait", "owner").check_returncode()
    wait_until_gone(nodes, stopped_apps, stopped)
    assert replica_of(nodes, SERVED) == served


def test_the_next_run_reuses_the_replica_with_its_own_weights(nodes, recipe, served, two_runs):
    if two_runs.driver.poll() is None:
        two_runs.driver.kill()
    file, run = recipe("next", steps=2, rollout={"group": 8, "max_length": 12})
    job = nodes.job("submit", "--", "antiphon", "train", file)
    assert job.returncode == 0 and f"using {SERVED}" in job.stdout, job.stdout
    # The replica held the weights of the killed run, two large updates away from this one's.
    assert all(line["grad_norm"] > 0 for line in lines(two_runs.borrowed, "metrics"))
    assert [line["logprob_gap"] < 1e-4 for line in lines(run, "metrics")] == [True, True]
    assert not any("-next-" in app for app in nodes.apps())

    (status,) = json.loads(nodes.antiphon("serve", "status").stdout).values()
    assert [replica["pid"] for replica in status["replicas"]] == [served["pid"]]
    replica = psutil.Process(served["pid"])
    assert nodes.antiphon("serve", "down", "default").stdout == f"removed {SERVED}\n"
    wait_until_gone(nodes, {SERVED}, [replica])
