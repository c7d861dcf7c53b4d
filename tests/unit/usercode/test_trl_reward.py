import asyncio
import functools

import pytest

from rnowflow import RewardArgs, reward, trl_reward
from rnowflow.errors import Refused
from rnowflow.project.load import load_project
from tests.support.projects import row, write_project

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
COMPLETION = [{"role": "assistant", "content": "4"}]


def arguments_for(args, messages, **options):
    received = {}
    trl_reward(lambda **arguments: received.update(arguments) or [1], **options)(args, messages)
    return received


def test_a_reward_gets_a_batch_of_one_with_the_metadata_as_columns():
    received = arguments_for(RewardArgs({"answer": "4"}), PROMPT + COMPLETION)
    assert received.pop("log_extra")("column", [1]) is received.pop("log_metric")("name", 1) is None
    assert received == {"prompts": [PROMPT], "completions": [COMPLETION], "answer": ["4"]}


def test_the_completion_is_all_that_follows_the_rows_messages():
    episode = [*COMPLETION, {"role": "user", "content": "Sure?"}, *COMPLETION]
    assert arguments_for(RewardArgs(prompt_length=2), PROMPT + episode)["completions"] == [episode]


@pytest.mark.parametrize(("variables", "conversational"), [({"prompt_format": "text"}, None), ({}, False)])
def test_plain_prompts_give_strings(variables, conversational):
    received = arguments_for(RewardArgs({}, variables), PROMPT[1:] + COMPLETION, conversational=conversational)
    assert (received["prompts"], received["completions"]) == (["2 + 2?"], ["4"])


def test_async_partial_and_none():
    @reward(weight=2)
    async def scaled(completions, scale):
        return [scale]

    args, messages = RewardArgs({"scale": 9, "unused": 1}), PROMPT + COMPLETION
    adapted = trl_reward(functools.partial(scaled, scale=3))
    assert asyncio.run(adapted(args, messages)) == 3
    assert (adapted.__name__, adapted.rnowflow_reward["weight"]) == ("scaled", 2)
    assert trl_reward(lambda completions: [None])(args, messages) == 0


@pytest.mark.parametrize(("result", "found"), [(1.0, "float"), ([1, 2], "2 scores"), (None, "NoneType")])
def test_a_result_that_is_not_one_score_is_explained(result, found):
    with pytest.raises(TypeError, match=f"one score for each completion, but it returned {found}"):
        trl_reward(lambda completions: result)(RewardArgs(), PROMPT + COMPLETION)


def test_check_names_the_adapter(tmp_path):
    signatures = ["completions, **kwargs", "prompts, completions, **kwargs", "completions, answer"]
    source = "from rnowflow import *\n@reward\ndef letters(context, completions): return 1\n"
    source += "".join(f"@reward\ndef trl_{n}({signature}): return [1]\n" for n, signature in enumerate(signatures))
    with pytest.raises(Refused) as refusal:
        load_project(write_project(tmp_path / "project", rewards=source))
    problems = refusal.value.problems.found
    assert [problem.line for problem in problems] == [4, 6, 8]
    assert all("TRL's form" in problem.cause and "@trl_reward" in problem.fix for problem in problems)


def test_check_names_a_column_that_a_row_lacks(tmp_path):
    source = """
        from rnow.core import reward, trl_reward

        @reward(weight=2)
        @trl_reward
        def letters(prompts, completions, answer, hint=None, **kwargs): ...
    """
    folder = write_project(tmp_path / "project", rewards=source, rows=[row(metadata={"answer": 1}), row()])
    with pytest.raises(Refused) as refusal:
        load_project(folder)
    (problem,) = refusal.value.problems.found
    assert (problem.line, "needs the column `answer`" in problem.cause) == (2, True)


@pytest.mark.slow
def test_trls_own_rewards():
    from trl import rewards

    def score(function, text):
        return trl_reward(function)(
            RewardArgs({"solution": r"\frac{1}{3}"}), [*PROMPT, {**COMPLETION[0], "content": text}]
        )

    assert score(rewards.think_format_reward, "<think>\nHm.\n</think>\n4") == 1
    assert score(rewards.think_format_reward, "4") == 0
    assert score(rewards.accuracy_reward, r"\boxed{\frac{1}{3}}") == 1
    assert score(rewards.accuracy_reward, r"\boxed{\frac{1}{2}}") == 0
    with pytest.raises(TypeError, match="soft_overlong_punishment_reward needs `completion_ids`"):
        trl_reward(rewards.get_soft_overlong_punishment(100, 20))
