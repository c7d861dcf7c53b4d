"""Commands that messages suggest, written so that the user can paste them into a shell."""

import shlex
import shutil
import sys
from pathlib import Path

from rnowflow.utils.textfiles import display_path


def program() -> str:
    """Return the command that starts rnowflow, whether or not this environment is on the user's PATH."""
    script = Path(sys.executable).with_name("rnowflow")
    return "rnowflow" if shutil.which("rnowflow") or not script.exists() else shlex.quote(display_path(script))


def resume_command(run_dir: Path) -> str:
    return f"{program()} resume {shlex.quote(display_path(run_dir))}"
