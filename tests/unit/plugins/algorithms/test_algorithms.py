from dataclasses import replace
from itertools import product
from statistics import fmean, stdev
from unittest.mock import patch

import pytest
import torch

from rnowflow.api import LossInputs, Segment
from rnowflow.learner.batch import accepted, make_batch
from tests.support.episodes import ALGORITHMS, RL, episode, group

LENGTHS = [1, 3, 9, 27]
MASK = torch.arange(27) < torch.tensor(LENGTHS)[:, None]
ADVANTAGES = torch.tensor([1.2, -0.7, 0.4, -0.9])

# TRL's default multiplies the KL term by the ratio; the GRPO paper's loss, which is ours, does not.
AS_IN_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "sapo": {"loss_type": "sapo"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


def trl_loss(trainer_name, model_folder, settings, inputs, logprobs, entropy):
    import trl
    from datasets import Dataset

    common = {"use_cpu": True, "bf16": False, "report_to": "none", "max_completion_length": 32}
    config = getattr(trl, f"{trainer_name}Config")("trl", **common, **settings)
    data = Dataset.from_list([{"prompt": "a"}] * 8)
    trainer = getattr(trl, f"{trainer_name}Trainer")(
        str(model_folder), lambda **_: [0.0], args=config, train_dataset=data
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    trainer.use_vllm = "vllm_importance_sampling_mode" in settings
    inputs |= dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), MASK.long())
    with patch.object(trainer, "_get_per_token_logps_and_entropies", return_value=(logprobs, entropy, None)):
        return trainer._compute_loss(trainer.model, inputs | {"num_items_in_batch": MASK.sum()})


def assert_equal_losses(algorithm, expected, advantages, **columns):
    """Beyond each row's length the columns hold noise, which TRL masks and we never pass."""
    actual, weights = 0, algorithm.weights([episode(0, [5] * length) for length in LENGTHS])
    for row, (length, weight) in enumerate(zip(LENGTHS, weights, strict=True)):
        row_columns = {name: column[row, :length] for name, column in columns.items()}
        actual += (
            weight * algorithm.loss(LossInputs(advantages=advantages[row].expand(length), **row_columns)).sum()
        )
    torch.testing.assert_close(actual, expected)
    leaves = [column for column in columns.values() if column.requires_grad]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in (actual, expected))
    )


MISMATCH = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0}
OPTIONS = {
    "plain": ({"kl_penalty_coef": 0.0}, {"beta": 0.0}),
    "kl and mismatch": ({"kl_penalty_coef": 0.3, "mismatch_cap": 2.0}, {"beta": 0.3, **MISMATCH}),
    "entropy": ({"kl_penalty_coef": 0.0, "entropy_coef": 0.2}, {"beta": 0.0, "entropy_coef": 0.2}),
}


# TRL averages the entropy over tokens whatever the loss, and we average it as the loss is.
@pytest.mark.parametrize(
    ("name", "option"),
    [*product(AS_IN_TRL, ["plain", "kl and mismatch"]), *product(["dapo", "cispo"], ["entropy"])],
)
def test_the_loss_and_its_gradient_equal_trls(name, option, tiny_model):
    old, drift, reference, sampler, entropy = torch.randn(5, 4, 27, generator=torch.Generator().manual_seed(1))
    logprobs, entropy = (old + drift).requires_grad_(), entropy.abs().requires_grad_()
    options, trl_options = OPTIONS[option]
    inputs = {"old_per_token_logps": old, "ref_per_token_logps": reference, "sampling_per_token_logps": sampler}
    settings = AS_IN_TRL[name] | trl_options | {"use_bias_correction_kl": False}
    expected = trl_loss("GRPO", tiny_model, settings, inputs | {"advantages": ADVANTAGES}, logprobs, entropy)
    columns = {
        "old_logprobs": old,
        "sampler_logprobs": sampler,
        "reference_logprobs": reference,
        "entropy": entropy,
    }
    assert_equal_losses(ALGORITHMS[name](**options), expected, ADVANTAGES, logprobs=logprobs, **columns)


@pytest.mark.parametrize("seed", range(3))
def test_rloos_loss_and_its_gradient_equal_trls(seed, tiny_model):
    old, drift = torch.randn(2, 4, 27, generator=torch.Generator().manual_seed(seed))
    logprobs = (old + drift / 10).requires_grad_()
    inputs = {"old_logps": (old * MASK).sum(1), "advantages": ADVANTAGES}
    expected = trl_loss("RLOO", tiny_model, {}, inputs, logprobs, old)
    assert_equal_losses(
        ALGORITHMS["rloo"](), expected, ADVANTAGES, logprobs=logprobs, old_logprobs=old, sampler_logprobs=old
    )


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (ALGORITHMS["grpo"](kl_penalty_coef=0), [-2.4, -1.0]),
        (ALGORITHMS["distill"](), [-4.0, -1.0]),
        (ALGORITHMS["distill"](loss_fn="ppo"), [-2.4, -1.0]),
        (ALGORITHMS["reinforce"](), [-2.4, -1.0]),
        (ALGORITHMS["ppo"](), [-2.4, -1.0]),
        (ALGORITHMS["grpo"](loss_fn="importance_sampling", kl_penalty_coef=0), [-4.0, -1.0]),
        (ALGORITHMS["rloo"](), [-2.0, -2.0]),
    ],
)
def test_worked_examples(algorithm, expected):
    old = torch.zeros(2)
    inputs = LossInputs(
        logprobs=torch.tensor([2, 0.5]).log(), old_logprobs=old, sampler_logprobs=old, advantages=old + 2
    )
    assert algorithm.loss(inputs).tolist() == pytest.approx(expected)


def advantages(name, *groups):
    algorithm = ALGORITHMS[name](kl_penalty_coef=0)
    return [example.advantages[0] for example in make_batch(algorithm, accepted(algorithm, groups))]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [deviation / (7**0.5 + 1e-4) for deviation in (-2, -1, 3)]),
        ("dr_grpo", [-2, -1, 3]),
        ("rloo", [-3, -1.5, 4.5]),
    ],
)
def test_advantages(name, expected):
    assert advantages(name, group(*map(episode, (0, 1, 5)))) == pytest.approx(expected)


@pytest.mark.parametrize("name", sorted(set(RL) - {"dapo"}))
@pytest.mark.parametrize(("reward", "size"), [(0.35, 8), (0.1, 3), (0.7, 1)])
def test_equal_rewards_and_lone_survivors_have_an_advantage_of_exactly_zero(name, reward, size):
    assert (
        advantages(
            name,
            group(
                *[episode(reward, values=[0.0, 0.0] if name == "ppo" else None)] * size, episode(0, error="failed")
            ),
        )
        == [0] * size
    )


def test_an_unscored_episode_is_left_out_not_scored_zero():
    with_error = group(episode(1), episode(0), episode(0, error="raised"), episode(1))
    assert advantages("dr_grpo", with_error) == pytest.approx([1 / 3, -2 / 3, 1 / 3])


def test_dapo_rejects_groups_without_spread_and_penalises_the_last_fifth_of_the_limit():
    assert len(advantages("dapo", group(episode(1), episode(1)), group(episode(0), episode(1)))) == 2
    shaped = [ALGORITHMS["dapo"]().shape(episode(1, [5] * length, limit=20)) for length in (3, 16, 17, 20)]
    assert shaped == pytest.approx([1, 1, 0.75, 0])
    cut_in_one_turn = replace(episode(1, limit=20), ended="length")
    assert [ALGORITHMS["dapo"](overlong_share=share).shape(cut_in_one_turn) for share in (0.2, 0)] == [0, 1]


def test_ppo_clips_a_large_ratio_on_a_negative_advantage_too():
    old = torch.zeros(3)
    logprobs = torch.tensor([0.5, 2, 9]).log().requires_grad_()
    loss = ALGORITHMS["ppo"]().loss(
        LossInputs(logprobs=logprobs, old_logprobs=old, sampler_logprobs=old, advantages=old - 1)
    )
    assert loss.tolist() == pytest.approx([0.8, 2, 3])
    assert torch.autograd.grad(loss.sum(), logprobs)[0].tolist() == pytest.approx([0, 2, 0])


def test_the_value_loss_is_the_worse_of_the_plain_and_the_clipped():
    values = torch.tensor([0.1, 0.9, -0.5], requires_grad=True)
    loss = ALGORITHMS["ppo"]().value_loss(values, torch.zeros(3), torch.ones(3))
    assert loss.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert torch.autograd.grad(loss.sum(), values)[0].tolist() == pytest.approx([-0.9, 0, -1.5])


@pytest.mark.parametrize("sampled", [[[1, 2, 3, 4]], [[1, 4, 5, 9]], [[1, 2], [3, 8]]])
def test_returns_skip_what_lies_between_the_sampled_tokens(sampled):
    segments = [
        Segment(tokens=(0,) * 10, sampled=indices, logprobs=[0.0] * len(indices), versions=[])
        for indices in sampled
    ]
    played = replace(episode(1, values=[0.0] * 4), segments=segments)
    assert ALGORITHMS["ppo"](gamma=0.5).returns(played) == [0.125, 0.25, 0.5, 1]


def whitened(values):
    return pytest.approx([(value - fmean(values)) / (stdev(values) + 1e-4) for value in values])


def flat_advantages(algorithm, *episodes):
    return [value for example in make_batch(algorithm, [group(*episodes)]) for value in example.advantages]


@pytest.mark.parametrize("name", ["ppo", "grpo"])
def test_gae_is_the_return_less_the_value_whitened(name):
    algorithm = ALGORITHMS[name](**({"adv_estimator": "gae"} if name == "grpo" else {}))
    episodes = episode(1, values=[0.5, 0.75]), episode(0, (2,), values=[0.5])
    assert flat_advantages(algorithm, *episodes) == whitened([0.5, 0.25, -0.5])
    assert (algorithm.returns(episodes[0]), algorithm.min_group_size) == ([1, 1], 1)


def test_gae_with_a_lambda_of_a_half():
    # The errors of one step are 0.75 - 0.5 and 1 - 0.75.
    assert ALGORITHMS["ppo"](gae_lambda=0.5).returns(episode(1, values=[0.5, 0.75])) == [0.5 + 0.25 + 0.125, 1]


@pytest.mark.parametrize("name", ["reinforce", "grpo"])
def test_reinforce_puts_the_kl_in_the_return_and_not_in_the_loss(name):
    algorithm = ALGORITHMS[name](kl_penalty_coef=0.1, **({"adv_estimator": "reinforce"} if name == "grpo" else {}))
    episodes = episode(1, reference_logprobs=[-1, -2]), episode(0, (2,), reference_logprobs=[-4])
    assert flat_advantages(algorithm, *episodes) == whitened([0.7, 0.8, -0.4])
    assert (algorithm.needs, algorithm.contributes([0.0])) == ({"reference"}, False)


def test_rloo_puts_the_summed_kl_in_the_reward():
    episodes = episode(1, reference_logprobs=[-1, -2]), episode(0, (2,), reference_logprobs=[-4])
    assert flat_advantages(ALGORITHMS["rloo"](kl_penalty_coef=0.1), *episodes) == pytest.approx([1.1, 1.1, -1.1])


def test_distillation_adds_the_task_advantage_only_where_there_are_rewards():
    taught = [episode(0, teacher_logprobs=[-1, -2]), episode(1, (2,), teacher_logprobs=[-4])]
    rewarded = [replace(episode, scores={"task": episode.reward}) for episode in taught]
    algorithm, task = ALGORITHMS["distill"](kl_penalty_coef=0.5), 0.5 / (0.5**0.5 + 1e-4)
    assert flat_advantages(algorithm, *taught) == [-0.5, -1, -2]
    assert flat_advantages(algorithm, *rewarded) == pytest.approx([-0.5 - task, -1 - task, -2 + task])
    assert algorithm.needs == {"teacher"}
