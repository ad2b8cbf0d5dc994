"""What a reward is given, and what it must offer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from runtime.audio import Audio
from runtime.pictures import Image, Pixels, Video
from runtime.trajectory import Message, Output, Row, Score


@dataclass(frozen=True)
class Sample:
    """One generated sample, as a reward sees it."""

    prompt: str | list[dict[str, Any]]
    """The row's prompt: a text or a chat."""
    completion: str | None = None
    audio: Audio | None = None
    row: Row = field(default_factory=dict)
    """The whole data row, with its extra columns."""
    truncated: bool = False
    """Whether generation hit `rollout.max_length`."""
    image: Image | None = None
    video: Video | None = None
    """Its soundtrack is `audio`."""
    messages: Sequence[Message] | None = None
    """An agent's conversation, as its last call left it."""

    @classmethod
    def of(cls, row: Row, made: Output, truncated: bool = False) -> Self:
        others = made.image, made.video, made.messages
        return cls(row["prompt"], made.text, made.audio, row, truncated, *others)

    def frames(self, count: int | None = None) -> Pixels:
        """uint8 [frames, height, width, 3]: the image, or `count` of the video's frames, or all."""
        if self.video:
            return self.video.frames(count)
        if self.image:
            return self.image.pixels()[None]
        raise ValueError("the sample has neither an image nor a video")


class Reward(Protocol):
    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        """Scores one group, in order. A scorer's failure is a `Score` with no reward."""
        ...
