"""Weights, and which rewards decide whether an episode passes."""

import ast
import textwrap
from pathlib import Path

import pytest

from rnowflow.project.penalties import is_penalty
from rnowflow.project.sources import Source
from tests.support.agents import ONE_WORKER
from tests.support.endpoints import chat
from tests.support.projects import row, write_project

REWARDS = """
    @reward
    def correct(args, messages): return args.metadata["correct"]
    @reward
    def formatted(args, messages): return 1.0
    @reward
    def brevity(args, messages): return 0.0 if args.metadata["words"] < 3 else -0.01 * args.metadata["words"]
    @reward
    def signed(args, messages): return 1.0 if args.metadata["correct"] else -0.5
    @reward
    def opaque(args, messages): return args.metadata["opaque"]
    @reward(weight=-2)
    def rude(args, messages): return args.metadata["opaque"]
    @reward(weight=0)
    def logged(args, messages): return 1 / args.metadata["words"]
    @reward(weight=0.25, decides_pass=True)
    def marked(args, messages): return args.metadata["correct"]
    @reward(decides_pass=False)
    def bonus(args, messages): return 0.5
    @reward(precondition=True, weight=0)
    def gate(args, messages): return args.metadata["opaque"]
"""
CASES = [
    ("correct brevity", {"words": 3}, 0.97, True),
    ("correct brevity", {"words": 1}, 1, True),
    ("correct brevity", {"words": 200}, -1, True),
    ("correct brevity", {"correct": 0, "words": 1}, 0, False),
    ("correct brevity formatted", {"correct": 0, "words": 3}, 0.97, False),
    ("signed formatted", {"correct": 0}, 0.5, False),
    ("correct opaque", {"opaque": -0.03}, 0.97, True),
    ("formatted opaque", {"opaque": 0}, 1, False),
    ("formatted opaque", {"opaque": -1}, 0, False),
    ("brevity", {"words": 1}, 0, False),
    ("correct rude", {"opaque": 0.25}, 0.5, True),
    ("rude", {"opaque": 1}, -2, False),
    ("correct logged", {"words": 4}, 1, True),
    ("logged correct", {"words": 0}, 1, True),
    ("marked opaque", {"opaque": 0.5}, 0.75, True),
    ("marked formatted", {"correct": 0}, 1, False),
    ("correct bonus", {}, 1.5, True),
    ("marked gate", {"opaque": 0}, 0, False),
    ("correct gate", {"opaque": 0.5}, 1, True),
]


def test_totals_and_passes(play):
    rows = [row(rewards=names.split(), metadata={"correct": 1} | metadata) for names, metadata, _, _ in CASES]
    episodes = play("", "reply", rewards=REWARDS, rows=rows, overrides=ONE_WORKER)
    assert [(round(episode["total"], 9), episode["passed"]) for episode in episodes] == [
        case[2:] for case in CASES
    ]
    assert (episodes[12]["rewards"], episodes[13]["rewards"]) == ({"correct": 1, "logged": 0.25}, {"correct": 1})
    assert "logged, which is only logged, gave no score" in play.stderr


def test_the_config_weights_and_marks_any_reward_built_in_ones_too(play):
    rows = [
        row(rewards=["marked", "regex"], metadata={"correct": 0, "answer": answer, "pattern": "x"})
        for answer in ("7", "8")
    ]
    overrides = "reward=exact_match", "reward.weights={exact_match: 3, regex: 0}", "reward.pass_on=[exact_match]"
    episodes = play("", model=[chat("7")], rewards=REWARDS, rows=rows, overrides=[*overrides, *ONE_WORKER])
    assert [(episode["total"], episode["passed"]) for episode in episodes] == [(3, True), (0, False)]


@pytest.mark.parametrize("override", ["reward.weights.leters=2", "reward.pass_on=leters"])
def test_a_weight_for_no_reward_is_refused(override, rnowflow, tmp_path):
    write_project(tmp_path)
    assert "did you mean 'letters'" in rnowflow("check", override, status=2).err


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return -0.001 * len(text)", True),
        ("return COST * len(text)", True),
        ("return -max(0, len(text) - 100) / 1000", True),
        ("return min(0.0, (100 - len(text)) / 1000)", True),
        ("return max(-1.0, -len(text) / 1000)", True),
        ("return float(helper(text))", True),
        ("if len(text) > 9:\n    return -0.03\nreturn 0", True),
        ("score = 0.0\nfor word in text:\n    score -= 0.1\nreturn score", True),
        ("score = 0\nscore = score - len(text)\nreturn round(score, 2)", True),
        ("score = 1.0\nscore -= 0.1\nreturn score", False),
        ("return sum(-0.1 for word in text)", True),
        ("if n <= 400:\n    return 0.0\nif n <= 500:\n    return (400 - n) / 100\nreturn -1.0", True),
        ("return (LIMIT - n) * 0.01 if n > LIMIT else 0", True),
        ("return (LIMIT - n) * 0.01 if n < LIMIT else 0", None),
        ("return 1 - len(text) / 100", None),
        ("return 2 * similarity(text) - 1", False),
        ("return {'7': 1.0}.get(text, -0.5)", False),
        ("return 1.0 if text else -1.0", False),
        ("return float(text == '7') - 0.01 * len(text)", False),
        ("if not text:\n    return -0.5\nreturn text == '7'", False),
        ("return 0.0", None),
        ("return grade(text) or -1", None),
        ("if not text:\n    return -1\nreturn grade(text)", None),
        ("score = -1\nscore, why = grade(text)\nreturn score", None),
        ("return f(text)", None),
    ],
)
def test_a_penalty_is_recognized_by_what_its_code_can_return(body, expected):
    text = "COST = -0.01\ndef helper(text): return -len(text)\ndef f(text):\n" + textwrap.indent(body, "    ")
    assert is_penalty("f", {"rewards": Source(Path("rewards.py"), text, ast.parse(text))}) is expected


@pytest.mark.parametrize("name", ["Length_Penalty", "overlong"])
def test_a_penalty_whose_code_does_not_show_it_is_recognized_by_its_name(name):
    assert is_penalty(name, {}) is True
