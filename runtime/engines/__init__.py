"""What generates samples. An engine's module is imported only when it is used."""

from typing import TYPE_CHECKING, cast

from runtime.engines.base import Engine, EngineSpec

if TYPE_CHECKING:
    from runtime.families.base import Family
    from runtime.families.text import Text


def build_engine(family: "Family", spec: EngineSpec) -> Engine:
    if spec.settings.kind == "megatron-inference":
        from runtime.engines.megatron.needs import check_needs

        check_needs(family, spec.model, spec.device)
        from runtime.engines.megatron.engine import MegatronEngine

        return MegatronEngine(cast("Text", family), spec)
    if spec.settings.kind != "embedded":
        from runtime.engines.server.engine import ServerEngine

        return ServerEngine(family, spec)
    from runtime.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine(family, spec)
