"""Settings of flow models: the picture, the denoising steps, and which of them explore."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from runtime.section import Section

Noisy = Literal["sde", "cps"]
SIZES = ("height", "width", "aspect_ratio", "short_edge", "seconds")

# A flow step's log-probability is a mean over the latent, so it moves far less than a token's.
FLOW_DEFAULTS: dict[str, dict[str, Any]] = {
    "objective": {
        "clip_low": 1e-4,
        "clip_high": 1e-4,
        "std": "batch",
        "max_gap": 1e-3,
        "max_gap_p99": 1e-2,
        "max_stale_gap": 1e-1,
    },
    "train": {"lora": 32, "lr": 1e-4},
}


class FlowSettings(Section):
    steps: Annotated[int, Field(ge=2)] = 10
    """Denoising steps of a training sample."""
    eval_steps: Annotated[int, Field(ge=2)] = 40
    """Those of an evaluation, which adds no noise."""
    transition: Noisy = "sde"
    """How a noisy step is taken. Every other step follows the ODE."""
    noise: PositiveFloat = 0.7
    """The noise level of a noisy step."""
    window: tuple[NonNegativeInt, PositiveInt] = (1, 4)
    """The steps that may be noisy, counted from 0: the first, and one past the last."""
    noisy_steps: PositiveInt = 2
    """How many consecutive steps of `window` are noisy, and trained. Each group draws its own."""
    guidance: Annotated[float, Field(ge=1)] = 1.0
    """The scale of classifier-free guidance, in engine and trainer alike. 1 is none."""
    negative_prompt: str = " "
    """What guidance steers away from."""
    height: PositiveInt = 512
    """Of an image, in pixels."""
    width: PositiveInt = 512
    """Of an image, in pixels."""
    aspect_ratio: Literal["21:9", "16:9", "4:3", "1:1", "3:4", "9:16"] = "16:9"
    """Of a video. Quote it: YAML reads a bare 16:9 as a number."""
    short_edge: PositiveInt = 768
    """Of a video, in pixels. H3 rounds both edges to 32, and shrinks them to 768 x 1344's area."""
    seconds: Annotated[float, Field(ge=0.5, le=15)] = 4
    """Of a video. It is rounded up to a length that the model can make."""
    batch: PositiveInt = 16
    """Samples that the embedded engine denoises or decodes at a time."""
    encode_on_cpu: bool = False
    """Keeps the text encoder out of the GPU's memory, as `placement.take_turns` always does."""
    shard: bool = False
    """Splits the frozen model among the trainer's ranks (FSDP2)."""
    compile: bool = True
    """On a GPU and without `shard`, compiles SD3, which delays the first step by minutes."""

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        first, end = self.window
        if end > self.steps or end - first < self.noisy_steps:
            raise ValueError(
                f"window={list(self.window)} must end by steps={self.steps}, and hold "
                f"noisy_steps={self.noisy_steps}"
            )
        if self.transition == "cps" and self.noise > 1:
            raise ValueError(f"transition=cps takes a noise of at most 1, not {self.noise}")
        return self
