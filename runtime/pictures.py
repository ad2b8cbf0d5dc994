"""Images and videos as they travel from an engine to the rewards and the run folder."""

import io
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from runtime.audio import Waveform

Pixels = NDArray[np.uint8]
_H264 = {"crf": "18", "preset": "veryfast", "threads": "1"}


@dataclass(frozen=True)
class Image:
    """The bytes of one image file. Engines write PNG."""

    data: bytes = field(repr=False)

    @classmethod
    def from_pixels(cls, pixels: Pixels) -> Self:
        import PIL.Image

        file = io.BytesIO()
        PIL.Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        return cls(file.getvalue())

    def pixels(self) -> Pixels:
        """[height, width, 3], as a viewer shows it: upright, and on white where it is clear."""
        import PIL.Image
        import PIL.ImageOps

        image = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(self.data)))
        if image.mode.startswith("I;16"):  # Pillow would clip it to 8 bits, and not scale it.
            image = PIL.Image.fromarray((np.array(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = PIL.Image.new("RGBA", image.size, "white")
            image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
        return np.array(image.convert("RGB"))


@dataclass(frozen=True)
class Video:
    """The bytes of one video file. Engines write MP4: H.264, with AAC sound."""

    data: bytes = field(repr=False)

    @classmethod
    def from_frames(
        cls, frames: Pixels, fps: int, sound: tuple[Waveform, int] | None = None
    ) -> Self:
        """Takes [frames, height, width, 3]. `sound` is [2, samples] in [-1, 1], and their rate."""
        import av

        file = io.BytesIO()
        with av.open(file, "w", format="mp4") as clip:
            picture = clip.add_stream("libx264", fps, _H264)
            picture.cctx.height, picture.cctx.width = frames.shape[1:3]
            if sound:
                track = clip.add_stream("aac", sound[1], layout="stereo")
                stereo = av.AudioFrame.from_ndarray(sound[0].copy(order="C"), "fltp", "stereo")
                stereo.sample_rate, stereo.pts = sound[1], 0
                clip.mux([*track.encode(stereo), *track.encode()])
            for frame in frames:
                clip.mux(picture.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            clip.mux(picture.encode())
        return cls(file.getvalue())

    def frames(self, count: int | None = None) -> Pixels:
        """[frames, height, width, 3]: all, or `count` evenly spread. One is the middle one."""
        import av

        with av.open(io.BytesIO(self.data), "r") as clip:
            frames = list(clip.decode(video=0))
        if count == 1:
            frames = [frames[len(frames) // 2]]
        elif count:
            frames = [frames[round(at)] for at in np.linspace(0, len(frames) - 1, count)]
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames], dtype=np.uint8)
