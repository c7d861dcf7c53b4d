"""The hooks that a plugin module may define. Each but the last returns `{name: part class}`."""

from collections.abc import Mapping
from pathlib import Path

import pluggy

from rnowflow.interfaces import Algorithm, Engine, ModelFamily, Reward, Rule, Sandbox, Tracker

hookspec = pluggy.HookspecMarker("rnowflow")


class Hooks:
    @hookspec
    def rnowflow_algorithms(self) -> Mapping[str, type[Algorithm]] | None:
        """Chosen by `algorithm.name`."""

    @hookspec
    def rnowflow_models(self) -> Mapping[str, type[ModelFamily]] | None:
        """Chosen by `model.family`."""

    @hookspec
    def rnowflow_engines(self) -> Mapping[str, type[Engine]] | None:
        """Chosen by `rollout.engine`."""

    @hookspec
    def rnowflow_sandboxes(self) -> Mapping[str, type[Sandbox]] | None:
        """Chosen by `sandbox.name`."""

    @hookspec
    def rnowflow_rewards(self) -> Mapping[str, type[Reward]] | None:
        """Chosen by `reward.name` for every entry, or by an entry's own `rewards`."""

    @hookspec
    def rnowflow_trackers(self) -> Mapping[str, type[Tracker]] | None:
        """Chosen by `tracker.name`."""

    @hookspec
    def rnowflow_rules(self) -> Mapping[str, type[Rule]] | None:
        """The doctor applies them all. A name is the id of its findings."""

    @hookspec
    def rnowflow_config_dir(self) -> Path | None:
        """A folder of Hydra config groups, such as `algo/NAME.yaml`."""
