"""Builds the links to the pages that describe each rule's diagnosis or fix."""

from rnowflow.api import Source


def handbook(topic: str, page: str) -> Source:
    folder = "https://github.com/thinkwee/AgentsMeetRL/blob/HEAD/skills/agents-meet-rl/problems/training"
    return Source(f"AgentsMeetRL, on {topic}", f"{folder}/{page}.md")


def trl(topic: str, file: str) -> Source:
    return Source(f"TRL, on {topic}", f"https://github.com/huggingface/trl/blob/HEAD/{file}")


def verl(topic: str, file: str) -> Source:
    return Source(f"verl, on {topic}", f"https://github.com/volcengine/verl/blob/HEAD/docs/{file}")
