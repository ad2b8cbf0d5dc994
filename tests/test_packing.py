from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.training import attention
from runtime.training.packing import Branch, Tree, distribute, pack_trees
from runtime.training.segments import cut_tiles, find_segments

CELLS = 2


@st.composite
def forests(draw, longest=9):
    """Every prompt token and action is unique, so a value tells where it came from."""
    lengths = st.integers(1, longest)
    shapes = draw(
        st.lists(st.tuples(lengths, st.lists(lengths, min_size=1, max_size=4)), max_size=5)
    )
    values = iter(range(10**6))

    def fresh(*shape):
        return np.fromiter(values, np.int32, np.prod(shape)).reshape(shape)

    def branch(steps):
        actions = fresh(steps, CELLS)
        return Branch(actions, actions % 3 > 0)

    return [Tree(fresh(prompt), list(map(branch, branches))) for prompt, branches in shapes]


def visible(ends):
    places = np.arange(len(ends))
    return (places <= places[:, None]) & (places[:, None] < ends)


@given(forests().filter(bool))
def test_each_step_is_predicted_from_exactly_its_own_history(trees):
    pack = pack_trees(trees, CELLS)
    inputs = np.zeros(len(pack.positions), int)
    inputs[pack.is_prompt], inputs[~pack.is_prompt] = pack.prompt_inputs, pack.action_inputs[:, 0]
    assert len(set(inputs)) == len(inputs) == sum(tree.tokens for tree in trees)
    steps = zip(pack.predictors, pack.targets, pack.mask, strict=True)
    for tree in trees:
        for branch in tree.branches:
            for row in range(len(branch.actions)):
                predictor, target, mask = next(steps)
                seen = visible(pack.ends)[predictor]
                assert list(inputs[seen]) == [*tree.prompt, *branch.actions[:row, 0]]
                assert list(pack.positions[seen]) == list(range(seen.sum()))
                assert (target == branch.actions[row]).all() and (mask == branch.mask[row]).all()
    assert next(steps, None) is None


@st.composite
def attempts(draw):
    """An agent's tree: a shared opening, then rows in depth-first order that fork anywhere."""
    parents, path = [-1, 0], [0, 1]
    for row in range(2, draw(st.integers(3, 14))):
        del path[max(1, len(path) - draw(st.sampled_from([0, 0, 0, 1, 2, 9]))) :]
        parents.append(path[-1])
        path.append(row)
    rows = range(len(parents))
    tokens = [0, *(draw(st.integers(1, 2)) for _ in rows[1:])]
    mask = [False, *(draw(st.booleans()) for _ in rows[1:])]
    return Branch(np.int32(tokens)[:, None], np.array(mask)[:, None], parents=np.int32(parents))


@given(st.lists(attempts(), min_size=1, max_size=3))
def test_each_sampled_row_of_an_agents_tree_sees_exactly_its_ancestors(branches):
    tree = Tree(np.zeros(0, np.int32), branches).with_shared_opening()
    pack = pack_trees([tree], 1)
    assert len(tree.prompt) and len(pack.positions) == tree.tokens
    inputs = np.append(pack.prompt_inputs, pack.action_inputs)
    steps = zip(pack.predictors, pack.targets, strict=True)
    for branch in branches:
        for row in np.flatnonzero(branch.mask):
            predictor, target = next(steps)
            history, at = [], row
            while (at := branch.parents[at]) >= 0:
                history.insert(0, branch.actions[at, 0])
            seen = visible(pack.ends)[predictor]
            assert list(inputs[seen]) == history and target == branch.actions[row]
            assert list(pack.positions[seen]) == list(range(len(history)))
    assert next(steps, None) is None


@given(forests(), st.integers(1, 60), st.integers(1, 3))
def test_every_sample_lands_once_with_its_prompt_and_within_the_budget(trees, budget, ranks):
    shares = distribute(trees, budget, ranks)
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1

    def samples(trees):
        return sorted((id(branch), id(tree.prompt)) for tree in trees for branch in tree.branches)

    batches = [batch for share in shares for batch in share]
    assert samples(tree for batch in batches for tree in batch) == samples(trees)
    for batch in batches:
        assert sum(tree.tokens for tree in batch) <= budget or len(samples(batch)) == 1


@given(st.lists(attempts(), min_size=1, max_size=3), forests())
def test_the_segments_describe_the_tree_mask_and_the_tiles_cover_them(branches, plain):
    agents = Tree(np.zeros(0, np.int32), branches).with_shared_opening()
    first, second = pack_trees([agents], 1).ends, pack_trees(plain, CELLS).ends
    ends = np.append(first, len(first) + second)
    segments, seen = find_segments(ends), np.zeros((len(ends), len(ends)), bool)
    for segment, token in cut_tiles(segments, 4):
        rows = slice(token, min(token + 4, segments[segment, 1]))
        assert not seen[rows].any()
        while segment >= 0:
            start, stop, _, segment = segments[segment]
            seen[rows, start:stop] = True
    assert (np.tril(seen) == visible(ends)).all()


@given(st.lists(attempts(), min_size=1, max_size=3), forests(), st.integers(1, 9))
def test_attention_by_blocks_equals_attention_under_the_whole_mask(branches, plain, block):
    agents = Tree(np.zeros(0, np.int32), branches).with_shared_opening()
    first, second = pack_trees([agents], 1).ends, pack_trees(plain, CELLS).ends
    ends, random = np.append(first, len(first) + second), torch.Generator().manual_seed(0)
    inputs = [torch.randn(len(ends), heads, 4, generator=random) for heads in (4, 2, 2)]
    with mock.patch.object(attention, "_FEWEST_QUERIES", block):
        layout = attention.TreeLayout(ends, cos=torch.ones(1), sin=torch.zeros(1))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in inputs), torch.from_numpy(visible(ends)), enable_gqa=True
    )
    torch.testing.assert_close(layout.attend(*inputs), expected.transpose(0, 1))
