import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["antiphon", "actors", "deployments", "placement", "runtime"]


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way_and_the_runtime_needs_no_ray(layer):
    forbidden = {*LAYERS[: LAYERS.index(layer)], "tests", *(["ray"] if layer == "runtime" else [])}
    for file in (ROOT / layer).rglob("*.py"):
        assert not forbidden.intersection(imported_packages(file)), file


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("antiphon.cli", "numpy"),
        ("actors.rollouts, actors.weight_sync, deployments.reward", "torch"),
    ],
)
def test_light_processes_stay_light(modules, heavy):
    code = f"import sys, {modules}; assert '{heavy}' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_lock_files_name_no_host():
    assert "://" not in "".join(file.read_text() for file in ROOT.glob("*.lock"))
