"""Reads a recipe and its `key=value` overrides into `Settings`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from runtime.config.run import Settings
from runtime.config.train import lora_over, lora_section
from runtime.data.sources import HUB
from runtime.errors import SettingsError


class _Loader(yaml.SafeLoader):
    """YAML's own lets a repeated key drop the first one's settings without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets '{key.value}' again")
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def load_recipe(file: Path, overrides: Iterable[str] = ()) -> Settings:
    """Input paths in the file are relative to it; `output` and overrides, to the current folder."""
    try:
        tree = yaml.load(file.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"cannot read {file}: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise SettingsError(f"{file} must hold settings as `key: value` lines")
    _anchor_inputs(tree, file.absolute().parent)
    for override in overrides:
        _apply(tree, override)
    _anchor_inputs(tree, Path.cwd())
    tree["output"] = _absolute(tree.get("output", f"runs/{file.stem}"), Path.cwd())
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise SettingsError("\n".join(map(_explain, error.errors()))) from None


def _explain(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    message: str = problem["msg"].removeprefix("Value error, ")
    # A URL may be refused for holding a key.
    if not isinstance(problem["input"], dict) and "://" not in str(problem["input"]):
        key += f"={problem['input']!r}"
    return f"{key}: {message}" if key else message


def _apply(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise SettingsError(f"'{override}' is not of the form key=value")
    *parents, last = key.split(".")
    node: Any = tree
    try:
        for part in parents:
            if isinstance(node, dict) and part == "lora":
                node[part] = lora_section(node.get(part))
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        # Scalars stay text for their setting to convert: YAML would read `output=007` as 7.
        value = yaml.safe_load(text) if text == "null" or text.startswith(("[", "{")) else text
        if key == "train.lora" and isinstance(node, dict) and not text.startswith("{"):
            value = lora_over(node.get(last), value)
        node[int(last) if isinstance(node, list) else last] = value
    except yaml.YAMLError:
        raise SettingsError(f"{key}: '{text}' is not valid YAML") from None
    except (TypeError, ValueError, IndexError):
        hint = "" if isinstance(node, dict | list) else f" in {node!r}; give its section as {{...}}"
        raise SettingsError(f"{key}: there is no such setting or list entry{hint}") from None


def _absolute(path: Any, base: Path) -> Any:
    return str(base / Path(path).expanduser()) if isinstance(path, str) and path else path


def _anchor_inputs(tree: dict[str, Any], base: Path) -> None:
    def section(node: Any) -> dict[str, Any]:
        return node if isinstance(node, dict) else {}

    def listed(node: Any) -> list[dict[str, Any]]:
        return list(map(section, node)) if isinstance(node, list) else []

    for parent, key in (("data", "train"), ("data", "eval"), ("sft", "data")):
        if key in (node := section(tree.get(parent))) and not str(node[key]).startswith(HUB):
            node[key] = _absolute(node[key], base)
    model, agent = section(tree.get("model")), section(tree.get("agent"))
    rewards = listed(tree.get("rewards")) + listed(section(tree.get("eval")).get("rewards"))
    # A model that is no folder is left as it is, to be looked up on the hub.
    for node, key in ((model, "path"), *((reward, "model") for reward in rewards)):
        if isinstance(folder := _absolute(node.get(key), base), str) and Path(folder).is_dir():
            node[key] = folder
    for node, key in ((model, "family"), *((part, "function") for part in (agent, *rewards))):
        if ".py:" in str(node.get(key)):
            node[key] = _absolute(node[key], base)
