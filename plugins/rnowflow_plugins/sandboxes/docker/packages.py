"""Writes the build context that adds a project's requirements to an image.

The packages are downloaded on this machine, for the image's Python and platform. So the user's index and
certificates apply, no credential enters the image, the engine needs no network, and the image needs no pip.
"""

import json
import re
from pathlib import Path

from rnowflow_plugins.sandboxes import requirements
from rnowflow_plugins.sandboxes.docker.inspection import Image, Interpreter
from rnowflow_plugins.sandboxes.files import FileSelection

_PACKAGES = "/opt/rnowflow/packages"
# Without bytecode, every box would compile what it imports. Some packages ship files that don't compile.
_FINISH = f"""
cd {_PACKAGES} && mkdir -p "$1" /usr/local/bin && mv first "$1/rnowflow.pth" && cp -R bin/. /usr/local/bin || exit
"$0" -I -m compileall -qq . || true
"""
_MANYLINUX = (17, 28, *range(31, 41))  # the releases of glibc 2 that uv can target
# The two shebangs that uv writes. The second is for an interpreter whose path is long or has spaces.
_SHEBANG = re.compile(rb"\A#!(?:\S*python\S*\n|/bin/sh\n'''exec' .*\n' '''\n)")


def write_build_context(folder: Path, image: Image, files: FileSelection) -> None:
    """Install the requirements into `folder`, and write a Dockerfile that adds them to `image`. This blocks."""
    python, packages, scripts = image.python, folder / "packages", folder / "packages/bin"
    assert python
    target = [
        "--target",
        str(packages),
        "--python-version",
        python.version,
        "--python-platform",
        _platform(python),
    ]
    requirements.install(files, [*target, "--link-mode=copy"], f"the image {image.name!r}")

    scripts.mkdir(parents=True, exist_ok=True)
    for script in filter(Path.is_file, scripts.iterdir()):
        script.write_bytes(_SHEBANG.sub(f"#!{python.path}\n".encode(), script.read_bytes()))
    for origin in packages.glob("*.dist-info/direct_url.json"):
        origin.unlink()  # its URL may contain a token
    # This .pth file puts the requirements ahead of the image's own packages, whose versions may differ.
    prepend = f"sys.path.insert(sys.path.index({python.site!r}), {_PACKAGES!r})"
    (packages / "first").write_text(f"import site, sys; {prepend}; site.addsitedir({_PACKAGES!r})\n")
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)

    finish = f"RUN {json.dumps(['sh', '-c', _FINISH, python.path, python.site])}"
    as_root = ["USER 0", finish, f"USER {image.user}"] if image.user else [finish]
    steps = [f"FROM {image.id}", f"COPY packages {_PACKAGES}", *as_root]
    (folder / "Dockerfile").write_text("\n".join(steps))


def _platform(python: Interpreter) -> str:
    if python.glibc is None:
        return f"{python.machine}-unknown-linux-musl"
    minor = int(python.glibc.split(".")[1])
    return (
        f"{python.machine}-manylinux_2_{max((release for release in _MANYLINUX if release <= minor), default=17)}"
    )
