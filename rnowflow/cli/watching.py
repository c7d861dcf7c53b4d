"""`status`, `logs` and `stop`."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rnowflow.cli import terminal
from rnowflow.errors import Failed, Refused
from rnowflow.evaluation.results import count_episodes, headline
from rnowflow.remote.accounts import selected_account
from rnowflow.remote.runs import list_runs
from rnowflow.runs import atomic
from rnowflow.runs.folder import RunFolder, known_runs
from rnowflow.utils.textfiles import display_path

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def status(as_json: bool) -> int:
    runs = []
    for run in map(RunFolder, dict.fromkeys(known_runs().values())):
        try:
            runs.append(_facts(run))
        except (Refused, OSError) as refusal:
            log.warning("%s", refusal)
    if account := selected_account():
        runs = [run | {"cluster": None} for run in runs]
        try:
            runs += list_runs(account)
        except (Failed, Refused) as fault:
            log.warning("The runs on %s are not listed: %s", account.name, fault)
    runs.sort(key=lambda run: run["created"])
    return terminal.say_rows(runs if as_json else list(map(_readable, runs)), as_json, "No runs yet.")


def describe(name: str, as_json: bool) -> int:
    run = RunFolder.find(name)
    facts, record = _facts(run), run.record()
    more = {
        "project": record["project"],
        "started_from": record["started_from"],
        "checkpoints": run.checkpoints.steps(),
    }
    if as_json:
        terminal.say_json(facts | more | {"metrics": run.last_metrics() if facts["step"] is not None else {}})
    else:
        lines = _readable(facts) | {"created": facts["created"], "dir": display_path(run.path)} | more
        terminal.say_table([[key.replace("_", " "), terminal.cell(value)] for key, value in lines.items()])
    return 0


def logs(name: str, last: int | None, *, follow: bool) -> int:
    """With `follow`, the status is 1 if the run fails."""
    run = RunFolder.find(name)
    with suppress(FileNotFoundError), run.log_file.open("rb") as file:
        pending = b"".join(deque(file, last))
        while True:
            going_on = follow and run.is_locked()
            whole, ended, pending = (pending + file.read()).rpartition(b"\n")
            if ended:
                terminal.say(whole.decode(errors="replace"))
            if not going_on:
                break
            time.sleep(_POLL_SECONDS)
    if run.state() == "failed" and run.record()["state"] == "running":
        terminal.note(f"Its process died. Go on with: rnowflow resume {run.record()['id']}", "red")
    return int(follow and run.state() == "failed")


def stop(name: str, *, save_model: bool, ask: bool) -> int:
    run = RunFolder.find(name)
    run_id, running = run.record()["id"], run.state() == "running"
    if running:
        if ask and not terminal.confirm(f"Stop {run_id}? It can be resumed."):
            return 1
        run.stop_request.touch()
        terminal.note("Waiting for it to save a checkpoint ...")
        while run.is_locked():
            time.sleep(_POLL_SECONDS)
    facts = _facts(run)
    step = terminal.cell(facts["step"])
    said = f"{run_id} {'has' if running else 'had already'} {facts['state']}, after step {step}."
    terminal.say(f"{said} {usage(facts)}")
    if save_model:
        _save_model(run)
        terminal.say(f"Model: {run.model_folder}")
    return 0


def usage(record: dict[str, Any]) -> str:
    cost = (
        "unknown, since runtime.price_per_hour is not set" if record["cost"] is None else _dollars(record["cost"])
    )
    return f"Duration: {terminal.duration(record['seconds'])}. Cost: {cost}."


def noted(score: object, note: str) -> str:
    """Format a score with the count of its failed and lost episodes beside it."""
    return terminal.cell(score) + (f" ({note})" if note else "")


def _save_model(run: RunFolder) -> None:
    with run.writing():
        if run.record()["state"] == "finished":
            return
        if (checkpoint := run.checkpoints.latest()) is None:
            raise Refused(
                "the run has saved no step, so there is no model", "resume it first", display_path(run.path)
            )
        with atomic.folder(run.model_folder) as folder:
            checkpoint.copy_model(folder)
        run.update_record(model_step=checkpoint.progress.step)


def _facts(run: RunFolder) -> dict[str, Any]:
    state, record = run.state(), run.record()
    last = _unless_damaged(lambda: {"step": 0} | run.last_metrics()) or {"step": None}
    return {
        "id": record["id"],
        "state": state,
        "step": last["step"],
        "steps": record.get("steps"),
        "reward": last.get("reward/mean"),
        "episodes": last.get("episodes/total"),
        "failed": last.get("episodes/failed"),
        "errors": last.get("episodes/errors"),
        "held_out": _unless_damaged(lambda: _last_score(run)),
        "loss": last.get("loss"),
        "seconds": record.get("seconds", 0.0),
        "cost": record.get("cost"),
        "created": record["created"],
        "dir": str(run.path),
    }


def _unless_damaged(read: Callable[[], dict[str, Any] | None]) -> dict[str, Any] | None:
    """One damaged file must not hide what else is known of its run."""
    try:
        return read()
    except (Refused, OSError) as fault:
        log.warning("%s", fault)
        return None


def _last_score(run: RunFolder) -> dict[str, Any] | None:
    for step in run.evaluated_steps()[-1:]:
        if result := run.load_eval(step):
            return {"step": step} | headline(result)
    return None


def _readable(facts: dict[str, Any]) -> dict[str, Any]:
    counts = count_episodes(facts.get("failed"), facts.get("errors") or 0, facts.get("episodes") or 0)
    held_out = None
    if score := facts.get("held_out"):
        value = f"{score['measure']} {score['value']:.3f}" if score["measure"] else "-"
        held_out = noted(f"{value} at step {score['step']}", score["note"])
    return {
        "id": facts["id"],
        "state": facts["state"],
        "step": f"{'?' if facts['step'] is None else facts['step']}/{facts['steps'] or '?'}",
        "reward": noted(facts["reward"], "" if facts["reward"] is None else counts),
        "loss": facts["loss"] if facts["reward"] is None else None,
        "held-out": held_out,
        "duration": terminal.duration(facts["seconds"]),
        "cost": None if facts["cost"] is None else _dollars(facts["cost"]),
    } | {key: facts[key] for key in facts.keys() & {"cluster"}}


def _dollars(cost: float) -> str:
    return f"${cost:,.2f}"
