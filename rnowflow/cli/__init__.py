"""The `rnowflow` command."""

import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from rnowflow import privacy
from rnowflow.errors import Failed, Refused


def main() -> NoReturn:
    os.environ.update(privacy.ENVIRONMENT)
    gc.set_threshold(50_000)  # imports make millions of objects that last, and the default rescans them often
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    if status:
        os._exit(status)  # the compute thread may be deep in a download or a backward pass that nobody awaits
    gc.freeze()
    sys.exit(0)


def run(arguments: list[str]) -> int:
    """Carry out a command line, and return its exit status."""
    from rnowflow.cli import terminal
    from rnowflow.cli.app import dispatch
    from rnowflow.logs import handled_by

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
            terminal.note(f"error: {failure}", "red")
        except Exception:
            terminal.note(traceback.format_exc(), "red")
        return 1
