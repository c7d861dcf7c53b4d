"""`doctor` and `report`."""

import shlex
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rnowflow.cli import terminal
from rnowflow.cli.transcript import say_message, say_part
from rnowflow.doctor.diagnosis import Diagnosis, Finding, diagnose, rules
from rnowflow.doctor.lookup import entries, look_up
from rnowflow.doctor.reading import open_chart
from rnowflow.doctor.report import MARK, report_page
from rnowflow.errors import Refused
from rnowflow.runs import atomic
from rnowflow.utils.textfiles import display_path

_WIDTH = 100
_EXAMPLE_MESSAGES, _EXAMPLE_CHARACTERS = 4, 300


def examine(name: str, as_json: bool) -> int:
    label, chart, run = open_chart(name)
    diagnosis = diagnose(chart, rules(chart.settings.get("doctor.ignore", ())))
    actions = run.record().get("actions", []) if run else []
    if as_json:
        terminal.say_json({"run": label, "steps": len(chart.rows), **asdict(diagnosis), "actions": actions})
        return 0
    terminal.say(f"{label}: {_verdict(diagnosis, len(chart.rows))}")
    for finding in diagnosis.findings:
        _say_finding(finding)
    for action in actions:
        _say(f"\nAt step {action['step']}, for {action['rule']}: {action['said']}")
    if not diagnosis.conclusive:
        _say(
            f"\nToo few steps for: {', '.join(f'{rule} ({steps})' for rule, steps in diagnosis.too_short.items())}"
        )
    # Of our own runs, a missing metric only means that the rule doesn't apply.
    if lacking := {rule: why for rule, why in diagnosis.unsupported.items() if not run or "failed" in why}:
        terminal.say("\nNot checked:")
        terminal.say_table([[f"  {rule}", why] for rule, why in lacking.items()])
    return 0


def explain(description: str, as_json: bool) -> int:
    found = look_up(description)
    if as_json:
        terminal.say_json({"matches": found})
    elif not found:
        _say(f"Nothing matches that. These can be looked up: {', '.join(one['id'] for one in entries())}")
    else:
        for one in found:
            _say(f"\n{one['id']}: {one['summary']}")
            for advice in one["advice"]:
                _say(f"  - {advice}", 4)
            _say_source(one["source"])
    return 0


def report(names: list[str], output: Path) -> int:
    if output.exists() and not (output.is_file() and MARK.encode() in output.read_bytes()[:300]):
        raise Refused("exists, and is not a report", "choose another --output", display_path(output))
    page = report_page(list(map(open_chart, names)))
    output.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_text(output, page)
    terminal.say(f"Wrote {display_path(output.resolve())}")
    return 0


def _verdict(diagnosis: Diagnosis, steps: int) -> str:
    if count := len(diagnosis.findings):
        return f"{count} finding{'s' * (count > 1)} in {steps:,} steps."
    if not diagnosis.conclusive:
        needed = max(diagnosis.too_short.values())
        return f"too short to judge. Nothing found so far, in {steps} of the {needed} steps that it needs."
    return f"nothing found in {steps:,} steps, by {len(diagnosis.checked)} checks."


def _say_finding(finding: Finding) -> None:
    first, last = finding["steps"]
    terminal.say(f"\n{finding['id']} ({finding['severity']}, steps {first} to {last})")
    _say(f"  {finding['summary']} {finding['evidence']}", 2)
    if example := finding["example"]:
        terminal.say(
            f"\n  An episode of step {example['step']}, line {example['line']}, ended by {example['ended']}:"
        )
        for message in example["messages"][-_EXAMPLE_MESSAGES:]:
            say_message(message, _EXAMPLE_CHARACTERS)
        scores = ", ".join(f"{name} {score:.3g}" for name, score in example["rewards"].items())
        say_part(
            "error" if example["errors"] else "rewards", "".join(example["errors"]) or scores, _EXAMPLE_CHARACTERS
        )
    terminal.say()
    for cause in finding["causes"]:
        observed = f" ({cause['observed']})" if cause["observed"] else ""
        _say(f"  {cause['likelihood']:<10}{cause['cause'].removesuffix('.')}{observed}.", 12)
        if cause["likelihood"] != "unlikely":
            _say(f"{'':12}{cause['fix']}", 12)
            if cause["overrides"]:
                terminal.say(f"{'':14}{shlex.join(cause['overrides'])}")
    _say_source(finding["source"])


def _say_source(source: dict[str, Any] | None) -> None:
    if source:
        terminal.say(f"  {'source':<10}{source['title']}: {source['url']}")


def _say(text: str, indent: int = 0) -> None:
    if text.startswith("\n"):
        terminal.say()
    terminal.say(textwrap.fill(text.lstrip("\n"), _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False))
