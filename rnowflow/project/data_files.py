"""Loads a project's training rows and held-out rows."""

from pathlib import Path

from rnowflow.config.compose import Composed
from rnowflow.config.schema import Config
from rnowflow.errors import Problems, Refused, closest
from rnowflow.project.dataset import Dataset
from rnowflow.project.entries import EntryRules
from rnowflow.project.functions import Functions
from rnowflow.project.splits import split_by_prompt
from rnowflow.utils.textfiles import display_path


def load_datasets(
    folder: Path, composed: Composed, rules: EntryRules, problems: Problems, notices: list[str]
) -> tuple[Dataset | None, Dataset | None]:
    """Return the rows of `data.train_file`, and those of `data.eval_file` or else of eval.jsonl."""

    def load(key: str, name: object, problems: Problems) -> Dataset | None:
        if not (isinstance(name, str) and name):
            return None
        path = folder / Path(name).expanduser()
        if not path.is_file():
            near = closest(name, (file.name for file in folder.iterdir()), cutoff=0.75)
            fix = f"did you mean '{near}'?" if near else "create it; the path is relative to the project"
            problems.add(f"{key}: there is no file {display_path(path)}", fix, *composed.origin(key))
            return None
        with problems.collecting():
            return Dataset(path, rules, problems)
        return None

    train = load("data.train_file", composed.get("data.train_file"), problems)
    eval_file = composed.get("data.eval_file")
    if eval_file is not None or composed.get("data.val_split") or not (folder / "eval.jsonl").is_file():
        return train, load("data.eval_file", eval_file, problems)
    # The config doesn't name eval.jsonl, so the file may belong to another program.
    eval_problems = Problems()
    if not (held_out := load("data.eval_file", "eval.jsonl", eval_problems)):
        notices.append(
            f"eval.jsonl is not used, since none of its rows is an entry: {eval_problems.found[0].cause}."
        )
        return train, None
    problems.include(eval_problems)
    return train, held_out


def split_off_held_out(
    data: Dataset, config: Config, composed: Composed, tools: Functions, *, by_row: bool
) -> tuple[Dataset, Dataset]:
    """Split `data` into training and held-out rows by `data.val_split`. `by_row` may separate a prompt's rows."""
    place = composed.origin("data.val_split")
    count = max(1, round((config.data.val_split or 0) * len(data)))
    if count >= len(data):
        cause = f"data.val_split leaves none of the {len(data)} rows to train on"
        raise Refused(cause, "lower it, or add rows", *place)
    sides = data.split(count, config.seed) if by_row else split_by_prompt(data, count, config.seed, tools)
    if sides is None:
        cause = "data.val_split has nothing to hold out, since every row has the same prompt"
        raise Refused(cause, "remove it, and put the held-out rows in eval.jsonl", *place)
    return sides


def leak_notice(held_out: Dataset, lines: list[int]) -> str:
    return (
        f"{len(lines):,} of the {len(held_out):,} held-out rows have a prompt that is also trained on (the "
        f"first is {held_out.file}:{lines[0]}), so their score is too high. `rnowflow data stats` lists them."
    )
