"""`sandbox=bubblewrap`: runs each episode in its own Linux namespaces, for machines without Docker."""

from dataclasses import dataclass

from rnowflow.api import BoxOptions, BoxProvider, Sandbox
from rnowflow_plugins.sandboxes.limits import Limits


@dataclass(frozen=True, kw_only=True)
class Bubblewrap(Limits, Sandbox):
    """The settings of `sandbox=bubblewrap`."""

    async def start(self, options: BoxOptions) -> BoxProvider:
        from rnowflow_plugins.sandboxes.bubblewrap.provider import BubblewrapProvider

        return await BubblewrapProvider.start(self, options)


def rnowflow_sandboxes() -> dict[str, type[Sandbox]]:
    return {"bubblewrap": Bubblewrap}
