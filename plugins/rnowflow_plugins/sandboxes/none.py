"""`sandbox=none`: refuses a project that needs a sandbox."""

from dataclasses import dataclass

from rnowflow.api import BoxOptions, BoxProvider, Refused, Sandbox


@dataclass(frozen=True)
class NoSandbox(Sandbox):
    """A backend that refuses to start, so that sandboxed code can't run at all."""

    async def start(self, options: BoxOptions) -> BoxProvider:
        raise Refused(
            "the project needs a sandbox, but sandbox=none is set, and sandboxed code never runs without one",
            "use sandbox=docker, or sandbox=bubblewrap where there is no Docker engine",
        )


def rnowflow_sandboxes() -> dict[str, type[Sandbox]]:
    return {"none": NoSandbox}
