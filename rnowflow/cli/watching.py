from typing import Any

from rnowflow.cli import terminal

noted = terminal.with_note


def usage(record: dict[str, Any]) -> str:
    cost = (
        "unknown, since runtime.price_per_hour is not set" if record["cost"] is None else f"${record['cost']:,.2f}"
    )
    return f"Duration: {terminal.duration(record['seconds'])}. Cost: {cost}."
