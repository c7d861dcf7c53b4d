import random
from pathlib import Path

import numpy as np
import pytest

from rnowflow.errors import Refused
from rnowflow.project.load import DEMO, load_settings
from rnowflow.workflows.python.arguments import override_strings


def resolved(overrides):
    return load_settings(DEMO, override_strings(overrides)).resolved()


def test_text_stays_text():
    pieces = [
        "${oc.env:HOME}",
        "${",
        "\\",
        "'",
        '"',
        ",",
        "=",
        " ",
        "[",
        "}",
        "é",
        "null",
        "1e3",
        "???",
        "$",
        "\n",
    ]
    generator = random.Random(0)
    for text in [f"a{''.join(generator.choices(pieces, k=4))}" for _ in range(40)] + ["true", "007"]:
        assert resolved({"description": text})["description"] == text


def test_values_keep_their_types_and_sections_may_be_nested():
    config = resolved(
        {
            "trainer": {"learning_rate": np.float64(1e-5), "max_steps": np.int64(3)},
            "data.shuffle": False,
            "rollout.thinking_tokens": None,
            "run.dir": Path("some folder"),
            "doctor.ignore": ("entropy-collapse",),
            "runtime.learner": {"resources": {"accelerator_type:H100": 1}},
            "tracker": "none",
        }
    )
    assert config["trainer"].items() >= {"learning_rate": 1e-5, "max_steps": 3, "num_epochs": 1}.items()
    assert (config["data"]["shuffle"], config["rollout"]["thinking_tokens"]) == (False, None)
    assert (config["run"]["dir"], config["doctor"]["ignore"]) == ("some folder", ["entropy-collapse"])
    assert config["runtime"]["learner"]["resources"] == {"accelerator_type:H100": 1}
    assert config["tracker"] == {"name": "none"}


def test_a_list_of_strings_is_in_hydras_grammar():
    assert resolved(["seed=4", "description='${seed}'"])["description"] in (4, "4")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("seed=1", "neither a dict nor a list"), ({"seed=1": 2}, "not a config key"), ({"seed": {1}}, "type set")],
)
def test_what_a_config_cannot_hold_is_refused(overrides, message):
    with pytest.raises(Refused, match=message):
        override_strings(overrides)
