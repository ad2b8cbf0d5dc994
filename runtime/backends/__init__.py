"""Tells by a model's files what trains it: a diffusers pipeline has an index of its parts."""

from runtime.backends.base import Backend
from runtime.config.run import ModelSettings
from runtime.errors import SettingsError
from runtime.families import load_family
from runtime.imports import naming_extras, without_collections
from runtime.models import model_folder, pipeline_indexes


def load_backend(model: ModelSettings, *, download: bool = True) -> Backend:
    """Reads a model's description. With `download`, a hub model's tensors are fetched too."""
    weights = download and not model.random_weights
    with without_collections(), naming_extras():
        if not pipeline_indexes(model_folder(model.path, weights=False)):
            from runtime.backends.tokens import TokenBackend

            return TokenBackend(load_family(model.path, weights=weights, own=model.family))
        if model.family:
            raise SettingsError(f"model.family is for token models, and {model.path} is a pipeline")
        from runtime.backends.flow import FlowBackend
        from runtime.families.flow import load_flow_family

        return FlowBackend(load_flow_family(model.path, weights=weights))
