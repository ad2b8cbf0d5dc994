"""Tells by a model's files what trains it: a diffusers pipeline has an index of its parts."""

from runtime.backends.base import Backend
from runtime.families import load_family
from runtime.families.flow import load_flow_family, pipeline_indexes
from runtime.models import model_folder


def load_backend(name: str, *, weights: bool = False) -> Backend:
    """Reads a model's description. With `weights`, a hub model's tensors are downloaded too."""
    if pipeline_indexes(model_folder(name, weights=False)):
        from runtime.backends.flow import FlowBackend

        return FlowBackend(load_flow_family(name, weights=weights))
    from runtime.backends.tokens import TokenBackend

    return TokenBackend(load_family(name, weights=weights))
