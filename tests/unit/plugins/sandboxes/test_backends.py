"""The parts of the sandbox backends that need neither Docker nor bubblewrap."""

import asyncio

import pytest

from rnowflow.api import BoxOptions, Refused
from rnowflow_plugins.sandboxes.bubblewrap.disk import MemoryDisk
from rnowflow_plugins.sandboxes.docker.inspection import _workdir
from rnowflow_plugins.sandboxes.none import NoSandbox


@pytest.mark.parametrize(("free_mb", "allowed_mb"), [(100_000, 4096), (3000, 1500), (10, 256)])
def test_boxes_may_hold_less_as_their_disk_runs_out(free_mb, allowed_mb):
    disk = MemoryDisk(4096)
    disk.free = free_mb * 2**20
    assert disk.allowance == allowed_mb * 2**20


def test_a_read_only_workdir_is_kept_and_only_an_image_without_one_gets_tmp(caplog):
    assert [_workdir("image", declared, writable=False) for declared in ("/app", "")] == ["/app", "/tmp"]
    assert caplog.text.count("can't write to its WORKDIR") == 1


def test_sandbox_none_refuses_to_start_and_names_the_other_backends(tmp_path):
    with pytest.raises(Refused, match=r"(?s)sandbox=none is set.*sandbox=docker.*sandbox=bubblewrap"):
        asyncio.run(NoSandbox().start(BoxOptions(project=tmp_path, home=tmp_path)))
