"""Settings of an agent, and of the gateway through which it reaches the policy."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from runtime.config.engine import ServerUrl
from runtime.section import Reference, Section


class AgentSettings(Section):
    name: ClassVar[str] = "agent"

    function: Reference | None = None
    """Your function of one `Task`: `package.module:name` or `path/to/file.py:name`."""
    url: ServerUrl | None = None
    """Or the `/run` URL of a NeMo Gym agent."""
    max_turns: PositiveInt = 32
    """The most calls in an attempt. Each samples up to `rollout.max_length` tokens."""
    max_tokens: PositiveInt = 8192
    """The most tokens in an attempt, shown or sampled. What a call continues counts once."""
    timeout: PositiveFloat = 600
    """Seconds that an attempt may take, not counting its waits for the model."""
    max_body_mb: PositiveFloat = 4
    """The largest request."""
    concurrency: PositiveInt = 256
    """Attempts at a time."""
    weight: float = 1.0
    """The factor of the reward that the agent returns, in a sample's total."""
    lowest_reward: float = 0.0
    """The total of an attempt that a limit made fail; or its group's worst, if that is lower."""
    on_error: Literal["mask", "lowest"] = "mask"
    """Whether any other exception or timeout gives no reward, or is the policy's fault too."""
    host: str = Field("127.0.0.1", min_length=1)
    """Where the gateway listens, on the driver's node."""
    port: Annotated[int, Field(ge=0, lt=2**16)] = 0
    """0 takes a free one."""

    @model_validator(mode="after")
    def _is_a_function_or_a_url(self) -> Self:
        if bool(self.function) == bool(self.url):
            raise ValueError("give either `function` or `url`")
        if self.url and not self.port:
            raise ValueError("`url` needs the `port` at which Gym's model server looks for us")
        return self
