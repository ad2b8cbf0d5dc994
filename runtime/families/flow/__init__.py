"""The flow models that can be trained, by the `_class_name` of their diffusers pipeline."""

from runtime.errors import ModelError
from runtime.families.files import read_json
from runtime.families.flow.base import FlowFamily
from runtime.families.flow.h3 import MiniMaxH3
from runtime.families.flow.qwen_image import QwenImage
from runtime.families.flow.sd3 import StableDiffusion3
from runtime.models import model_folder, pipeline_indexes

FLOW_FAMILIES: dict[str, type[FlowFamily]] = {
    "MiniMaxH3ModularPipeline": MiniMaxH3,
    "QwenImagePipeline": QwenImage,
    "StableDiffusion3Pipeline": StableDiffusion3,
}


def load_flow_family(name: str, *, weights: bool = False) -> FlowFamily:
    """Reads a pipeline's description. With `weights`, a hub model's tensors are downloaded too."""
    indexes = map(read_json, pipeline_indexes(model_folder(name, weights=False)))
    by_class = {str(index.get("_class_name")): index for index in indexes}
    for kind, index in by_class.items():
        if family := FLOW_FAMILIES.get(kind):
            # A modular index describes a part that was not loaded only in its third entry.
            parts = [part for part in family.known_parts if any(index.get(part) or ())]
            folder = model_folder(name, weights=weights, parts=parts)
            return family(folder, parts, is_toy=bool(index.get("_word_vectors")))
    raise ModelError(
        f"{name} is a {' or '.join(by_class)}; supported are {', '.join(FLOW_FAMILIES)}"
    )
