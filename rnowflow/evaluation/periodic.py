"""Loads the saved evals that a project's `evals` key runs during training."""

import re
from dataclasses import dataclass, replace

from rnowflow.config.groups import fallback_engine
from rnowflow.config.overrides import assignment
from rnowflow.config.schema import Eval
from rnowflow.errors import Problems, Refused
from rnowflow.evaluation.plan import EvalPlan
from rnowflow.evaluation.saved import SavedEval
from rnowflow.evaluation.scoring import has_rewards
from rnowflow.project.load import model_overrides
from rnowflow.project.project import Project
from rnowflow.runs.journal import content_hash


@dataclass(frozen=True)
class PeriodicEval:
    """A saved eval that a run repeats at an interval of `every` steps, with the project that grades it."""

    name: str
    every: int
    project: Project
    plan: EvalPlan


def load_periodic(project: Project) -> list[PeriodicEval]:
    """Load every eval that the project's config names, and report all of their problems at once."""
    problems, loaded = Problems(), dict[str, PeriodicEval]()
    for eval_config in project.settings.config.evals:
        with problems.collecting():
            periodic = _load(project, eval_config)
            if periodic.name in loaded:
                raise Refused(f"two of the evals are named {periodic.name}", "give each a different name")
            loaded[periodic.name] = periodic
    problems.refuse_if_any()
    return list(loaded.values())


def _load(project: Project, eval_config: Eval) -> PeriodicEval:
    saved = SavedEval.find(eval_config.eval_id, project.folder)
    # The run's own sampler serves the eval. A local engine is named only to replace any saved endpoint.
    overrides = [*model_overrides(project.models[0]), assignment("rollout", fallback_engine()), "evals=[]"]
    # An eval that was saved from this project keeps using it after the project's folder is renamed.
    renamed = not saved.project_folder.is_dir() and saved.record["code"] == content_hash(project.code)
    eval_project = saved.load_project(project.folder if renamed else None, overrides)
    eval_project = replace(eval_project, models=project.models[:1])
    if not (eval_project.supervised or has_rewards(eval_project, eval_project.train)):
        raise Refused(f"the eval {saved.id} has no rewards", "for the KL to a teacher, set trainer.eval_step")
    temperatures = saved.plan.sampling(
        {1: eval_config.pass1, 4: eval_config.pass4, 8: eval_config.pass8},
        {1: eval_config.pass1_temp, 4: eval_config.pass4_temp, 8: eval_config.pass8_temp},
    )
    if not temperatures:
        raise Refused(f"the eval {saved.id} is left with no pass@k", "set one of pass1, pass4 and pass8 to true")
    name = re.sub(r"[^\w-]+", "-", eval_config.name or saved.id)
    return PeriodicEval(name, eval_config.step, eval_project, replace(saved.plan, temperatures=temperatures))
