"""One rank of a learner, driven through every case. usage: python ranks.py FOLDER RANK SIZE [PORT [DESCRIPTOR]]"""

import asyncio
import json
import random
import socket
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import torch

from pictures import noise, user
from rnowflow.api import Episode, Group, Segment
from rnowflow.modeling import full
from rnowflow.modeling.ranks import ALONE, Ranks, local
from rnowflow.project.load import load_settings
from rnowflow.runs.sources import resolve_model
from rnowflow.runtime.loading import Loader
from rnowflow.training.batch import make_batch
from rnowflow_plugins.models.causal_lm import CausalLM


def load_trainee(project, ranks=ALONE):
    return Loader(project, datetime(2020, 1, 1), ranks=ranks).trainee()


def played(chat, seed, sizes, images=True):
    """Groups with replies of 1, 3, 9 and 27 tokens."""
    rng, groups = random.Random(seed), []
    for index, size in enumerate(sizes):
        sees = images and index == 0 and hasattr(chat, "processor")
        prompt = chat.render([user(noise(), "What?") if sees else user("a" * rng.randint(1, 30))])
        episodes = []
        for length in (1, 3, 9, 27)[:size]:
            tokens = (*prompt, *rng.choices(range(10, 200), k=length))
            own = Segment(
                tokens=tokens,
                sampled=list(range(len(prompt), len(tokens))),
                logprobs=[-5.5] * length,
                versions=[0] * length,
            )
            episodes.append(
                Episode(segments=[own], messages=[], ended="stop", token_limit=27, reward=rng.random())
            )
        groups.append(Group(None, episodes))
    return groups


async def step(project, trainee, seed, sizes):
    groups = [Group(None, await trainee.annotate(one.episodes)) for one in played(trainee.chat, seed, sizes)]
    metrics = await trainee.update(make_batch(project.settings.algorithm, groups), 1.0, seed)
    learner, ranks = trainee._learner, trainee.policy.ranks
    optimizers = [learner._optimizer, *([learner._critic.optimizer] if learner._critic else [])]
    gradients = [
        ranks.assembled(torch.zeros_like(exact) if exact.grad is None else exact.grad, weight).flatten()
        for one in optimizers
        for weight, exact in zip(one.weights, one._exact, strict=True)
    ]
    return {"metrics": metrics, "gradient": torch.cat(gradients)}


async def run_case(project, folder, ranks, sizes):
    """A step, a checkpoint and a second step. Then the second again, from the checkpoint of any other size."""
    trainee = load_trainee(project, ranks)
    results = {"first": await step(project, trainee, 0, sizes)}
    (checkpoint := folder / f"checkpoint-{ranks.size}").mkdir(parents=True, exist_ok=True)
    await trainee.save(checkpoint, with_optimizer=True)
    results["second"] = await step(project, trainee, 1, sizes)
    results["weights"] = {name: one.detach().clone() for name, one in (await trainee.snapshot()).items()}
    trainee.policy.settle()
    weights = list(trainee.policy.model.parameters())
    results["held"] = sum(local(one).numel() for one in weights) / sum(one.numel() for one in weights)
    return trainee, results


async def resume(project, trainee, checkpoint, sizes):
    await trainee.load(checkpoint)
    await step(project, trainee, 1, sizes)
    return {name: one.detach().clone() for name, one in (await trainee.snapshot()).items()}


def case_project(base, model, overrides):
    settings = load_settings(base.folder, [*overrides, "runtime.threads=1", "trainer.learning_rate=1e-4"])
    return replace(base, settings=settings, models=[resolve_model(str(model), [Path()])])


async def main(folder, base, ranks):
    loaded, load_model = [], CausalLM.load_model
    CausalLM.load_model = lambda *arguments, **options: loaded.append(1) or load_model(*arguments, **options)
    wrote, save_file = [], full.save_file
    full.save_file = lambda tensors, file, *rest: wrote.append(file.name) or save_file(tensors, file, *rest)
    for name, (model, overrides, sizes) in json.loads((folder / "cases.json").read_text()).items():
        loaded.clear()
        wrote.clear()
        project = case_project(base, model, overrides)
        trainee, results = await run_case(project, folder / name, ranks, sizes)
        results["resumed"] = await resume(project, trainee, folder / name / "checkpoint-1", sizes)
        torch.save(
            results | {"loaded": bool(loaded), "wrote": set(wrote)}, folder / name / f"rank-{ranks.rank}.pt"
        )


if __name__ == "__main__":
    from rnowflow.project.load import load_project

    folder, (rank, size, port, *descriptor) = Path(sys.argv[1]), map(int, sys.argv[2:])
    listener = socket.socket(fileno=descriptor[0]) if descriptor else None
    ranks = Ranks.join(rank, size, ("127.0.0.1", port), listener, gpus=False) if size > 1 else ALONE
    asyncio.run(main(folder, load_project(folder / "project"), ranks))
