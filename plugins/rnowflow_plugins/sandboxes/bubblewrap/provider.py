"""Checks that bubblewrap works here, and says what an entry's image means without an engine."""

import logging
import shutil
import subprocess
from collections.abc import Mapping
from typing import Self

from rnowflow.api import BoxOptions, Refused, Unavailable
from rnowflow_plugins.sandboxes.box import CommandBox, TrackingProvider
from rnowflow_plugins.sandboxes.bubblewrap import isolation
from rnowflow_plugins.sandboxes.bubblewrap.box import Blueprint, BubblewrapBox
from rnowflow_plugins.sandboxes.bubblewrap.disk import MemoryDisk
from rnowflow_plugins.sandboxes.bubblewrap.environment import environment
from rnowflow_plugins.sandboxes.limits import Limits
from rnowflow_plugins.sandboxes.requirements import requirement_files
from rnowflow_plugins.sandboxes.streams import allow_many_files
from rnowflow_plugins.sandboxes.threads import in_background

log = logging.getLogger(__name__)


class BubblewrapProvider(TrackingProvider):
    def __init__(self, bwrap: str, limits: Limits, options: BoxOptions) -> None:
        """It blocks."""
        super().__init__(MemoryDisk(isolation.disk_mb(limits)))
        usage = subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout
        python = environment(options.home, requirement_files(options))
        command = [bwrap, *isolation.bwrap_options(limits, options, python, usage)]
        self._blueprint = Blueprint(command, python, isolation.rlimits(limits), self._disk)
        self._explained = False

        for key, case in isolation.unenforced(limits):
            log.warning("bubblewrap can't enforce sandbox.%s %s; sandbox.%s=0 accepts that.", key, case, key)
        if options.network:
            log.warning("The sandboxes share this machine's network, and so its ports and each other's.")

    @classmethod
    async def start(cls, limits: Limits, options: BoxOptions) -> Self:
        if (bwrap := shutil.which("bwrap")) is None:
            fix = "install the package bubblewrap (Linux only), or use sandbox=docker"
            raise Refused("sandbox=bubblewrap needs the program bwrap, which is not on PATH", fix)
        allow_many_files()
        provider = await in_background(lambda: cls(bwrap, limits, options))
        try:
            await (await provider.create("rnowflow/python", {})).close()
        except Unavailable as error:
            fix = "allow unprivileged user namespaces on this machine, or use sandbox=docker"
            raise Refused(str(error), fix) from error
        return provider

    async def prepare(self, image: str, *, needs_python: bool) -> None:
        if image.removesuffix(":latest") == "rnowflow/python" and needs_python:
            return
        if image.startswith(("local/", "rnowflow/")) or not needs_python:
            cause = f"the project needs what is in the image {image!r}, and bubblewrap runs no images"
            raise Refused(cause, "use sandbox=docker")
        if not self._explained:
            self._explained = True
            log.warning(
                "bubblewrap runs no images. In place of %s, or any other, a sandbox has this machine's system "
                "programs and its Python with requirements.txt.",
                image,
            )

    async def _new_box(self, image: str, environment: Mapping[str, str]) -> CommandBox:
        await self.prepare(image, needs_python=True)
        return BubblewrapBox(image, self._blueprint, environment)
