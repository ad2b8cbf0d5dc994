"""One denoising step as a Gaussian. The sampler draws from it, and the trainer scores under it."""

import math
from typing import Literal, NamedTuple

from torch import Tensor

from runtime.config.flow import Noisy


class Gaussian(NamedTuple):
    """Over a batch of latents. Its measures are means over each latent's elements."""

    mean: Tensor
    std: float

    def logprob(self, latents: Tensor) -> Tensor:
        return -self._distance(latents) - math.log(self.std * math.sqrt(2 * math.pi))

    def kl(self, other: "Gaussian") -> Tensor:
        """To the same step of another model, which has the same deviation."""
        return self._distance(other.mean)

    def _distance(self, latents: Tensor) -> Tensor:
        return (latents - self.mean).square().flatten(1).mean(dim=1) / (2 * self.std**2)


def transition(
    kind: Noisy | Literal["ode"], x: Tensor, flow: Tensor, now: float, then: float, noise: float
) -> Gaussian:
    """Steps `x` from the noise share `now` down to `then`. `flow` is noise minus data."""
    if kind == "ode":
        return Gaussian(x + (then - now) * flow, 0.0)
    noise_estimate = x + (1 - now) * flow
    if kind == "cps":
        angle = noise * math.pi / 2
        mean = (1 - then) * (x - now * flow) + then * math.cos(angle) * noise_estimate
        return Gaussian(mean, then * math.sin(angle))
    # At pure noise the diffusion rate is infinite, so the next level stands in.
    rate = noise**2 * now / (1 - (then if math.isclose(now, 1, abs_tol=1e-5) else now))
    drift = flow + rate / (2 * now) * noise_estimate
    return Gaussian(x + (then - now) * drift, math.sqrt(rate * (now - then)))
