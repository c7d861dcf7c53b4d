"""Episodes as JSON, for the run's folder and the tracker."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from rnowflow.types import Batch, Episode, Group, Message
from rnowflow.utils.redaction import redact


def rollout_records(group: Group, batch: Batch, *, held_out: bool) -> list[dict[str, Any]]:
    """`held_out` marks a prompt that is among the held-out rows too."""
    records, advantages = [], {id(example.segments): example.advantages for example in batch}
    for sample, episode in enumerate(group.episodes):
        said = storable(episode.messages)
        messages = redact(said)
        records.append(
            {
                "entry": group.entry.index,
                "line": group.entry.line,
                "sample": sample,
                "messages": messages,
                "prompt_messages": len(group.entry.messages) - (episode.prefill is not None),
                "rewards": episode.scores,
                "total": episode.reward if episode.error is None else None,
                **outcome_of(episode),
                "ended": episode.ended,
                "calls": redact([vars(call) for call in episode.calls]),
                **({"teacher_logprobs": episode.teacher_logprobs} if episode.teacher_logprobs else {}),
                **({"advantages": _compact(own)} if (own := advantages.get(id(episode.segments))) else {}),
                **({"held_out": True} if held_out else {}),
                # Token ids would spell out a secret that was taken out of the text.
                "segments": [vars(segment) for segment in episode.segments] if messages == said else [],
            }
        )
    return records


def outcome_of(episode: Episode) -> dict[str, Any]:
    """Whether it `passed`, the kind of its `failure`, and in `errors` the account of a failure or an outage."""
    trouble = episode.failure or episode.error
    return {
        "passed": episode.passed,
        "failure": redact(episode.failure.kind) if episode.failure else None,
        "errors": redact([str(trouble)] if trouble else []),
    }


def storable(messages: Sequence[Message]) -> list[Message]:
    """With each image replaced by a digest, since a run's screenshots would outweigh all else in its folder."""
    return [
        message | {"content": list(map(_without_pixels, content))}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]


def _compact(values: list[float]) -> list[float] | float:
    """One number, if all tokens share it."""
    return values[0] if len(set(values)) == 1 else [float(f"{value:.4g}") for value in values]


def _without_pixels(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return part
    return {"type": "image_url", "image_url": {"url": f"sha256:{sha256(repr(part).encode()).hexdigest()[:16]}"}}
