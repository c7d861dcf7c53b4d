"""How a model does on held-out rows, in the terms of what it is trained for."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice, takewhile
from statistics import fmean

from rnowflow.errors import Failed
from rnowflow.evaluation.plan import Plan
from rnowflow.evaluation.results import Result, keyed, summarise
from rnowflow.evaluation.scoring import evaluate, has_rewards
from rnowflow.project.dataset import Dataset
from rnowflow.project.load import Project
from rnowflow.runtime import Workers
from rnowflow.tasks import gather
from rnowflow.training.summaries import reverse_kl
from rnowflow.types import Entry, Episode

_ROWS_AT_ONCE = 128


async def measure_held_out(
    project: Project,
    workers: Workers,
    data: Dataset,
    plan: Plan,
    advance: Callable[[], None],
    seconds_left: Callable[[], float] = lambda: math.inf,
) -> Result:
    """Supervised rows give a `loss`, rows with rewards what the plan asks for, and a teacher a `teacher/kl`."""
    entries = takewhile(lambda _: seconds_left() > 0, data)
    per_token = partial(_per_token, project, workers, data.file)
    if project.supervised:
        return await per_token("loss", entries, advance)
    if workers.teacher and not has_rewards(project, data):
        return await per_token("teacher/kl", entries, advance)
    result = await evaluate(workers.episodes, data, plan, advance, seconds_left())
    if workers.teacher and seconds_left() > 0:
        of_teacher = await per_token("teacher/kl", entries, lambda: None)
        result["teacher/kl"] = of_teacher["teacher/kl"]
    return result


async def _per_token(
    project: Project, workers: Workers, file: str, name: str, entries: Iterable[Entry], advance: Callable[[], None]
) -> Result:
    """For the KL, replies are sampled as in training: greedy ones would not estimate it."""
    config = project.settings.config

    async def terms_of(episodes: list[Episode]) -> list[list[float]]:
        if workers.teacher:
            return list(map(reverse_kl, await workers.teacher.annotate(episodes)))
        rows = await workers.learner.logprobs([one.segments for one in episodes])
        return [[-logprob for logprob in row] for row in rows]

    remaining, per_entry, total, tokens, errors = keyed(entries), dict[str, dict[str, float]](), 0.0, 0, []
    while some := dict(islice(remaining, _ROWS_AT_ONCE)):
        groups = await gather(
            workers.episodes.group(one, 1, "held out", config.rollout.temperature) for one in some.values()
        )
        errors += [f"{file}:{one.entry.line}: {error}" for one in groups if (error := one.episodes[0].error)]
        scored = {key: one.episodes for key, one in zip(some, groups, strict=True) if not one.episodes[0].error}
        rows = iter(await terms_of([episode for episodes in scored.values() for episode in episodes]))
        for key, episodes in scored.items():  # a long text is several episodes
            terms = [term for row in islice(rows, len(episodes)) for term in row]
            per_entry[key] = {f"{name}/entry": fmean(terms or [0.0])}
            total, tokens = total + math.fsum(terms), tokens + len(terms)
        for _ in some:
            advance()
    if not tokens:
        raise Failed(f"No entry of {file} could be scored." + "".join(f" The first:\n{e}" for e in errors[:1]))
    counts = {"tokens": tokens, "entries": len(per_entry) + len(errors), "errors": len(errors)}
    return {name: total / tokens} | summarise(per_entry) | counts | {"samples": []}
