"""The `rnowflow` command."""

import errno
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from rnowflow.cli.streams import ignore_terminal_hangup
from rnowflow.errors import Failed, Refused
from rnowflow.utils import privacy


def main() -> NoReturn:
    os.environ.update(privacy.ENVIRONMENT)
    gc.set_threshold(50_000)  # imports create millions of long-lived objects, which the default rescans often
    ignore_terminal_hangup()
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    if status:
        os._exit(status)  # the compute thread may be deep in a download or a backward pass that nobody awaits
    gc.freeze()
    sys.exit(0)


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    from rnowflow.cli import terminal
    from rnowflow.cli.app import dispatch
    from rnowflow.utils.logs import handled_by

    with handled_by(terminal.LogHandler()):
        try:
            return dispatch(arguments)
        except Refused as refusal:
            terminal.report_refusal(refusal, as_json="--json" in arguments)
            return 2
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (Failed, OSError) as failure:
            terminal.note(f"error: {failure}{_disk_space_hint(failure)}", "red")
        except Exception:
            terminal.note(traceback.format_exc(), "red")
        return 1


def _disk_space_hint(failure: BaseException) -> str:
    """List the folders that rnowflow writes to if the disk is full, because that error often names no file."""
    cause = failure.__cause__ or failure
    if not isinstance(cause, OSError) or cause.errno not in (errno.ENOSPC, errno.EDQUOT):
        return ""
    import shutil
    import tempfile

    from rnowflow.utils.home import home

    folders = {"TMPDIR": tempfile.tempdir, "RNOWFLOW_HOME": home(), "this folder": os.getcwd()}  # noqa: PTH109
    lines = ["\nFree some space, or choose other folders:"]
    for name, folder in folders.items():
        with suppress(OSError):
            if folder:
                lines.append(f"  {folder} ({name}) has {shutil.disk_usage(folder).free / 2**20:,.0f} MiB free")
    return "\n".join(lines)
