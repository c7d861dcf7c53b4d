"""Two halves of a pass side by side, against the same pass on its own."""

import threading

import pytest
import torch

from rnowflow.learner import microbatches
from rnowflow.learner.microbatches import MicroBatch
from rnowflow.modeling.cpu import lanes
from tests.support.episodes import ALGORITHMS
from tests.support.tiny import make_policy
from tests.unit.learner.test_learner import groups, update
from tests.unit.modeling.test_prefix_sharing import assert_equals_plain, forest


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def always(monkeypatch):
    for name, value in {"_LEAST_WIDTH": 1, "_FEWEST_TOKENS": 1, "_LARGER_HALF": 0.99}.items():
        monkeypatch.setattr(lanes, name, value)


def watch(policy, fault=lambda: None):
    """The thread of each pass, and how many of torch's threads it had."""
    seen = []

    def note(*_):
        seen.append((threading.get_ident(), torch.get_num_threads()))
        fault()

    policy.model.get_input_embeddings().register_forward_hook(note)
    return seen


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("recomputed", [0.0, 1.0])
@pytest.mark.parametrize("threads", [2, 4])
def test_lanes_give_the_logprobs_and_gradients_of_plain_transformers(kind, recomputed, threads, always):
    torch.set_num_threads(threads)
    policy, plain = make_policy(kind)
    seen = watch(policy)
    with policy.recomputing_activations(recomputed):
        assert_equals_plain(policy, plain, forest(1), temperature=0.7)
    assert (len(set(seen)), [count for _, count in seen]) == (2, [threads // 2] * 2)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_an_update_is_the_same_with_and_without_lanes(name, request):
    metrics, gradients = update(ALGORITHMS[name](), groups())
    request.getfixturevalue("always")
    seen = watch(policy := make_policy()[0])
    in_lanes = update(ALGORITHMS[name](), groups(), policy)
    assert len({thread for thread, _ in seen}) == 2
    assert in_lanes[0] == pytest.approx(metrics, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(in_lanes[1], gradients, atol=1e-5, rtol=1e-4)


def test_a_retained_graph_gives_the_same_bits_again_and_no_grad_keeps_none(always):
    policy, _ = make_policy()
    total, weights = policy.logprobs(forest(2), 1.0).sum(), list(policy.adapter_weights().values())
    first = torch.autograd.grad(total, weights, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(total, weights)))
    with torch.no_grad():
        assert not policy.logprobs(forest(2), 1.0).requires_grad


@pytest.mark.parametrize("here", [True, False])
def test_a_failure_in_either_lane_reaches_the_caller_and_leaves_the_threads_as_they_were(here, always):
    policy, plain = make_policy()
    failing = [threading.get_ident()]

    def fault():
        if failing and (threading.get_ident() in failing) == here:
            raise torch.OutOfMemoryError

    seen = watch(policy, fault)
    with pytest.raises(torch.OutOfMemoryError):
        policy.logprobs(forest(0), 1.0)
    failing.clear()
    assert_equals_plain(policy, plain, forest(0), temperature=1.0)
    assert (len(seen), torch.get_num_threads()) == (4, 2)


def test_only_a_wide_fused_model_on_an_even_number_of_threads_uses_lanes():
    assert make_policy(hidden_size=256)[0].uses_lanes
    assert not make_policy()[0].uses_lanes
    assert not make_policy("granite", hidden_size=256)[0].uses_lanes
    torch.set_num_threads(3)
    assert not make_policy(hidden_size=256)[0].uses_lanes


def test_a_tree_is_cut_only_where_the_halves_are_even_and_repeat_little():
    def group(name, prompt, reply):
        return [(name,) * prompt + (at,) * reply for at in range(4)]

    assert lanes._halves([*group(9, 400, 50), *group(8, 400, 50)]) == ([4, 5, 6, 7], [0, 1, 2, 3])
    assert lanes._halves(group(9, 20, 100)) == ([0, 1], [2, 3])
    assert lanes._halves(group(9, 400, 50)) is None
    assert lanes._halves([*group(9, 900, 5), *group(8, 100, 5)]) is None
    assert lanes._halves(group(9, 2, 10)) is None


def test_pieces_are_paired_only_within_the_limit():
    pieces = [MicroBatch([at], tokens) for at, tokens in enumerate((40, 60, 70, 50, 30))]
    found = [(one.examples, one.tokens) for one in microbatches.paired(pieces, 100)]
    assert found == [([0, 1], 100), ([2], 70), ([3], 50), ([4], 30)]
