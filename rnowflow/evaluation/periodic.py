"""The saved evals that a project's `evals` asks for during training."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from rnowflow.config.overrides import assignment
from rnowflow.config.schema import Eval
from rnowflow.errors import Problems, Refused
from rnowflow.evaluation.plan import EvalPlan
from rnowflow.evaluation.saved import SavedEval
from rnowflow.evaluation.scoring import has_rewards
from rnowflow.project.load import Project, model_overrides
from rnowflow.runs.journal import key_of


@dataclass(frozen=True)
class PeriodicEval:
    """A saved eval that a run repeats `every` so many steps."""

    name: str
    every: int
    project: Project
    plan: EvalPlan


def load_periodic(project: Project) -> list[PeriodicEval]:
    problems, loaded = Problems(), dict[str, PeriodicEval]()
    for wanted in project.settings.config.evals:
        with problems.collecting():
            one = _load(project, wanted)
            if loaded.setdefault(one.name, one) is not one:
                raise Refused(f"two of the evals are named {one.name}", "give each a name of its own")
    problems.refuse_if_any()
    return list(loaded.values())


def _load(project: Project, wanted: Eval) -> PeriodicEval:
    saved = SavedEval.find(wanted.eval_id, project.folder)
    own_model = [*model_overrides(project.models[0]), assignment("rollout", "torch"), "evals=[]"]
    # An eval that was saved from this project goes on using it after the project is renamed.
    renamed = not Path(saved.record["project"]).is_dir() and saved.record["code"] == key_of(project.code)
    own = saved.load_project(project.folder if renamed else None, own_model)
    own = replace(own, models=project.models[:1])
    if not (own.supervised or has_rewards(own, own.train)):
        raise Refused(f"the eval {saved.id} has no rewards", "for the KL to a teacher, set trainer.eval_step")
    temperatures = saved.plan.sampling(
        {1: wanted.pass1, 4: wanted.pass4, 8: wanted.pass8},
        {1: wanted.pass1_temp, 4: wanted.pass4_temp, 8: wanted.pass8_temp},
    )
    if not temperatures:
        raise Refused(f"the eval {saved.id} is left with no pass@k", "set one of pass1, pass4 and pass8 to true")
    name = re.sub(r"[^\w-]+", "-", wanted.name or saved.id)
    return PeriodicEval(name, wanted.step, own, replace(saved.plan, temperatures=temperatures))
