"""`episodes`."""

from collections import Counter
from collections.abc import Sequence

from rnowflow.cli import terminal
from rnowflow.cli.transcript import say_message, say_part
from rnowflow.errors import Refused, suggest
from rnowflow.evaluation.episodes import OUTCOMES, Record, read_episodes
from rnowflow.evaluation.lookup import find_score
from rnowflow.utils.textfiles import display_path

_SHOWN_EPISODES = 10
_SHOWN_CHARACTERS = 1500


def show_episodes(
    name: str, periodic: str, outcomes: Sequence[str], most: int | None, *, whole: bool, as_json: bool
) -> int:
    """`most` is how many to show, where 0 means all."""
    for outcome in set(outcomes) - set(OUTCOMES):
        raise Refused(f"--only can't be {outcome!r}", suggest(outcome, OUTCOMES))
    score = find_score(name, periodic)
    if not score.episodes_file.is_file():
        if "loss" in score.result:
            raise Refused(f"{score.label} measured a loss, and played no episodes", "see `rnowflow data show`")
        if not score.result["provenance"].get("recorded", True):
            raise Refused(
                f"{score.label} is from a release that kept no episodes", "repeat it with `rnowflow eval`"
            )
        raise Refused("is missing", "restore it from a backup", display_path(score.episodes_file))

    records = sorted(read_episodes(score.episodes_file), key=lambda record: OUTCOMES.index(record["outcome"]))
    matching = [record for record in records if not outcomes or record["outcome"] in outcomes]
    chosen = matching[: (_SHOWN_EPISODES if most is None and not as_json else most) or None]
    if as_json:
        terminal.say_json(chosen)
        return 0
    counts = Counter(record["outcome"] for record in records)
    terminal.say(f"{score.label}: " + ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
    for kind, count in score.result["failures"].items():
        terminal.say(f"  {count:,} failed with {kind}")
    for record in chosen:
        _show(record, None if whole else _SHOWN_CHARACTERS)
    if len(chosen) < len(matching):
        terminal.say(
            f"\nThat is {len(chosen):,} of {len(matching):,}. -n 0 shows all, and --only chooses an outcome."
        )
    return 0


def _show(record: Record, most: int | None) -> None:
    sampling = f"temperature {record['temperature']:g}" if record["temperature"] else "greedy"
    terminal.say(
        f"\n{record['outcome'].upper()}: entry {record['entry']} (line {record['line']}), "
        f"sample {record['sample']}, {sampling}, ended by {record['ended']}"
    )
    for message in record["messages"]:
        say_message(message, most)
    if record["rewards"]:
        say_part("rewards", "  ".join(f"{name} {score:g}" for name, score in record["rewards"].items()))
    for error in record["errors"]:
        say_part("error", error, most)
