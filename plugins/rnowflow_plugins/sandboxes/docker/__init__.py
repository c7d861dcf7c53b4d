"""`sandbox=docker`: a container for each episode."""

from dataclasses import dataclass

from rnowflow.api import BoxOptions, BoxProvider, Sandbox, SettingError
from rnowflow_plugins.sandboxes.limits import Limits


@dataclass(frozen=True, kw_only=True)
class Docker(Limits, Sandbox):
    """The settings of `sandbox=docker`."""

    cpus: float = 2.0
    capabilities: tuple[str, ...] = ()
    """Linux capabilities that root gets besides the usual ones, such as SYS_PTRACE."""
    base_image: str | None = None
    """What rnowflow/python and rnowflow/browser are built on. Unset, it is their Dockerfiles' default."""
    network_name: str | None = None
    """The Docker network that `sandbox.network=true` joins. Unset, it is the default bridge."""
    build_network: str | None = None
    """The Docker network of a Dockerfile's RUN steps. Unset, it is the engine's default."""
    start_timeout: float = 20.0
    """Seconds for /start.sh to reach its `exec "$@"`."""
    terminate_timeout: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cpus and self.cpus < 0.01:
            raise SettingError("cpus", f"can't be {self.cpus}", "use at least 0.01, or 0 for no limit")
        for key in ("start_timeout", "terminate_timeout"):
            if getattr(self, key) <= 0:
                raise SettingError(key, "must be above 0", "give it in seconds")

    async def start(self, options: BoxOptions) -> BoxProvider:
        from rnowflow_plugins.sandboxes.docker.provider import DockerProvider

        return await DockerProvider.start(self, options)


def rnowflow_sandboxes() -> dict[str, type[Sandbox]]:
    return {"docker": Docker}
