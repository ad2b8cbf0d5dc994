import pytest

from runtime.rewards.base import Sample
from runtime.rewards.settings import MathSettings

pytestmark = pytest.mark.slow

CASES = [
    ("1/2", r"So it is \boxed{0.5}.", 1),
    (r"\frac{\sqrt{2}}{2}", r"The answer is $\frac{1}{\sqrt{2}}$", 1),
    ("She has 3 + 4 = 7, so\n#### 1200", "That makes 1,200 in all.", 1),
    (0.00001, r"\boxed{0.00001}", 1),
    ("1 000", "It is 1000", 1),
    (r"\frac{1", "1", None),
    (float("nan"), "1", None),
    (72, "First 72, but the answer is 27", 0),
    ("x^2", "I cannot say.", 0),
    ("4", "", 0),
]


def sample(answer, completion, **rest):
    return Sample("", completion, row={"answer": answer}, **rest)


async def test_equal_values_match_in_any_form_and_a_cut_off_answer_does_not():
    reward = MathSettings(calls=1).build("cpu", False)
    samples = [
        *(sample(*case[:2]) for case in CASES),
        sample(4, "4", truncated=True),
        sample("", "4"),
    ]
    scores = [score.reward for score in await reward.score(samples)]
    assert scores == [*(case[2] for case in CASES), 0, None]

    reward._timeout = 0.05
    (endless,) = await reward.score([sample(4, r"\boxed{9^{9^{9^9}}}")])
    reward._timeout = 60
    assert not endless.reward and (await reward.score([sample(4, "4")]))[0].reward == 1
