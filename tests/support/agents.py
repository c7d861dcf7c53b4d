"""Writes projects with tools, and plays their episodes against a scripted model."""

import textwrap

import pytest

from tests.support.endpoints import FakeEndpoint, chat
from tests.support.projects import CONFIG, row, write_project

HEADER = """\
import asyncio, os, subprocess, sys, time
from typing import Annotated, Any, Literal, Optional, Union
from rnow.core import RewardArgs, ToolArgs, get_response, llm_judge, reward, tool
"""
AGENT = CONFIG.replace("max_tokens: 6", "max_tokens: 6\n  max_turns: 8")
ONE_WORKER = "rollout.reward_workers=1", "rollout.tool_workers=1"
"""Overrides for tests that are not about concurrency. Starting a worker costs more than most of them."""


def write_agent(folder, tools, model="some/model", *, rewards=None, files=None, **options):
    sources = {"tools.py": tools} | ({"rewards.py": rewards} if rewards else {})
    sources = {name: HEADER + textwrap.dedent(source) for name, source in sources.items()}
    return write_project(folder, model, config=AGENT, files=sources | (files or {}), **options)


def scripted(*turns):
    """Return a model that plays these turns in every episode. Each is a call, a list of calls, or a reply."""

    def answer(request):
        turn = sum(message["role"] == "assistant" for message in request.body["messages"])
        step = turns[turn] if turn < len(turns) else "done"
        return chat(step) if isinstance(step, str) else chat(calls=step if isinstance(step, list) else [step])

    return answer


def results(episode):
    return [message["content"] for message in episode["messages"] if message["role"] == "tool"]


@pytest.fixture
def play(rnowflow, tmp_path):
    """Run `rnowflow test` on every row. `play.requests` then holds the model's requests."""

    def play(tools, *turns, overrides=(), status=0, model=None, rows=None, **options):
        project = write_agent(tmp_path / "agent", tools, rows=rows or [row()], **options)
        with FakeEndpoint(*(model or [scripted(*turns)])) as api:
            play.requests = api.requests
            result = rnowflow(
                "test", "-d", project, "--all", "--json", "--api-url", api.url, *overrides, status=status
            )
        play.stderr = result.err
        return result.json

    return play
