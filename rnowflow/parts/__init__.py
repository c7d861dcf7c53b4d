"""The swappable parts.

A part is a frozen dataclass whose fields are its config keys, so the core can validate and print its
settings without starting it. Parts import heavy libraries inside their methods, which keeps `check` quick.
"""

from rnowflow.parts.algorithm import Algorithm
from rnowflow.parts.engine import (
    ChatRequest,
    Endpoint,
    Engine,
    RemoteEngine,
    Reply,
    Sampler,
    ServedModel,
    Sharing,
    StandaloneEngine,
)
from rnowflow.parts.memory import GIB, Activations, Budget, Footprint, ModelSize, Workload
from rnowflow.parts.model import ChatFormat, ChatOptions, ModelFamily, ReadWeight
from rnowflow.parts.reward import Reward
from rnowflow.parts.rule import Cause, Check, Rule, Source, Symptom
from rnowflow.parts.sandbox import Box, BoxOptions, BoxProcess, BoxProvider, Sandbox
from rnowflow.parts.tracker import RunInfo, Tracker, TrackerRun

__all__ = [
    "GIB",
    "Activations",
    "Algorithm",
    "Box",
    "BoxOptions",
    "BoxProcess",
    "BoxProvider",
    "Budget",
    "Cause",
    "ChatFormat",
    "ChatOptions",
    "ChatRequest",
    "Check",
    "Endpoint",
    "Engine",
    "Footprint",
    "ModelFamily",
    "ModelSize",
    "ReadWeight",
    "RemoteEngine",
    "Reply",
    "Reward",
    "Rule",
    "RunInfo",
    "Sampler",
    "Sandbox",
    "ServedModel",
    "Sharing",
    "Source",
    "StandaloneEngine",
    "Symptom",
    "Tracker",
    "TrackerRun",
    "Workload",
]
