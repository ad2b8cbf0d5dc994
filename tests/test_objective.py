import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from runtime.config.train import ObjectiveSettings
from runtime.objective import advantages, step_losses

groups = st.lists(st.integers(-1000, 1000).map(lambda n: n / 8), min_size=2, max_size=16)


def test_advantages_use_the_sample_deviation():
    assert advantages([0.35] * 7 + [0])[-1] == pytest.approx(-2.47, abs=0.005)


@pytest.mark.parametrize("rewards", [[0.35] * 3, [0.1 + 0.2, 0.3, 0.3], [0, 0], [7.0]])
def test_equal_rewards_and_a_group_of_one_give_exactly_zero(rewards):
    assert advantages(rewards) == [0] * len(rewards)


def test_a_failed_score_is_left_out_of_the_baseline():
    high, low, failed, again = advantages([1, 0, None, 1])
    deviation = np.std([1, 0, 1], ddof=1)
    assert (high * deviation, low * deviation) == pytest.approx((1 - 2 / 3, 0 - 2 / 3))
    assert failed is None and again == high
    assert advantages([None, None]) == [None, None] and advantages([None, 3]) == [None, 0]


@given(groups, st.sampled_from([1e-200, 1e-6, 3, 1e200]), st.integers(-50, 50))
def test_advantages_are_standard_and_ignore_the_rewards_unit(rewards, scale, shift):
    assume(len(set(rewards)) > 1)
    found = advantages(rewards)
    assert (np.mean(found), np.std(found, ddof=1)) == pytest.approx((0, 1), abs=1e-9)
    assert advantages([(r + shift) * scale for r in rewards]) == pytest.approx(found, abs=1e-8)
    assert advantages([None, *rewards[::-1]])[1:] == pytest.approx(found[::-1], abs=1e-9)


def loss_and_slope(ratio=1.0, advantage=1.0, importance=1.0, reference=None, **settings):
    logprobs = torch.tensor([-3 + math.log(ratio)], requires_grad=True)
    losses = step_losses(
        ObjectiveSettings(**settings),
        logprobs=logprobs,
        old=torch.tensor([-3.0]),
        sampler=torch.tensor([-3 - math.log(importance)]),
        reference=None if reference is None else torch.tensor([reference]),
        advantage=torch.tensor([advantage]),
    )
    losses.loss.backward()
    return pytest.approx((losses.loss.item(), logprobs.grad.item()), abs=1e-5)


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"),
    [
        (1.0, 2.0, (-2.0, -2.0)),
        (1.25, 1.0, (-1.25, -1.25)),
        (1.5, 1.0, (-1.28, 0)),
        (1.5, -1.0, (1.5, 1.5)),
        (0.75, -1.0, (0.8, 0)),
        (0.75, 1.0, (-0.75, -0.75)),
    ],
)
def test_clipping_is_asymmetric_and_only_ever_pessimistic(ratio, advantage, expected):
    assert loss_and_slope(ratio, advantage) == expected


@pytest.mark.parametrize(("importance", "weight"), [(0.5, 0.5), (1.5, 1.5), (50, 2)])
def test_importance_weights_are_truncated_above(importance, weight):
    assert loss_and_slope(importance=importance) == (-weight, -weight)


def test_the_kl_term_is_the_non_negative_estimator():
    expected = (0.1 * (math.e - 2), 0.1 * (1 - math.e))
    assert loss_and_slope(advantage=0.0, reference=-2.0, kl=0.1) == expected
