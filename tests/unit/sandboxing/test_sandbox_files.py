"""What goes into a sandbox's image, and what is refused before any sandbox starts. No engine is needed."""

import asyncio
import os
import tarfile
import tempfile

import pytest

from rnowflow.api import BoxOptions, Refused, SettingError
from rnowflow_plugins.sandboxes.bubblewrap import Bubblewrap
from rnowflow_plugins.sandboxes.docker import Docker
from rnowflow_plugins.sandboxes.docker.dockerfile import build_context
from rnowflow_plugins.sandboxes.requirements import requirement_files

PRIVATE = [".env", "app/.env.local", "rewards.py", "train.jsonl", "app/answers.csv", "runs/a/log", "mine/run.json"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def archived(selection):
    with tempfile.TemporaryFile() as file:
        selection.archive(file)
        with tarfile.open(fileobj=file) as tar:
            return {entry.name: tar.extractfile(entry).read().decode() for entry in tar if entry.isfile()}


def context(folder, dockerfile):
    write(folder, {"Dockerfile.box": dockerfile})
    return build_context(folder / "Dockerfile.box", [folder / "app/answers.csv"], lambda name: f"built:{name}")


@pytest.mark.parametrize(
    ("step", "copied"),
    [
        ("RUN true", []),
        ("COPY . /app", ["a b.txt", "app/main.py", "tools.py"]),
        ("COPY * /app/", ["a b.txt", "app/main.py", "tools.py"]),
        ("COPY $SOURCE /app", ["a b.txt", "app/main.py", "tools.py"]),
        ("COPY */* /app/", ["app/main.py"]),
        ("copy --chown=1 *.py \\\n  # a comment\n\n  ./app/ /app/", ["app/main.py", "tools.py"]),
        ('ADD ["a b.txt", "/app/"]', ["a b.txt"]),
        ("COPY train.jsonl /app/", ["train.jsonl"]),
        ("COPY --from=first . /app", []),
        ("COPY ../outside link /app/", []),
    ],
)
def test_an_image_gets_what_it_copies_and_private_files_only_by_name(tmp_path, step, copied):
    project = tmp_path / "project"
    write(
        project, dict.fromkeys([*PRIVATE, "a b.txt", "app/main.py", "tools.py", "app/big.bin", "../outside"], "")
    )
    write(project, {".dockerignore": "# large\n**/*.bin\n"})
    (project / "link").symlink_to("../outside")
    names = archived(context(project, f"FROM base\n{step}\n")).keys() - {"Dockerfile.box", ".dockerignore"}
    assert sorted(names) == copied


def test_the_cache_follows_contents_and_modes_but_not_times(tmp_path):
    def digest(step="COPY start.sh /"):
        return context(tmp_path, f"FROM base\n{step}").digest()

    write(tmp_path, {"start.sh": "one"})
    first = digest()
    write(tmp_path, {"other": ""})
    os.utime(tmp_path / "start.sh", (1, 1))
    assert digest() == first
    (tmp_path / "start.sh").chmod(0o755)
    second = digest()
    write(tmp_path, {"start.sh": "two"})
    assert len({first, second, digest(), digest("COPY start.sh /app/")}) == 4


def test_our_own_names_are_never_left_for_the_engine_to_pull(tmp_path):
    files = archived(context(tmp_path, "from rnowflow/python AS one\nFROM local/two\nFROM other/local/three"))
    assert (
        files["Dockerfile.box"]
        == "from built:rnowflow/python AS one\nFROM built:local/two\nFROM other/local/three"
    )


def test_requirements_bring_what_they_refer_to(tmp_path):
    def files(text):
        write(tmp_path, {"requirements.txt": text})
        return requirement_files(BoxOptions(project=tmp_path, home=tmp_path))

    write(tmp_path, {"pins/a.txt": "-c b.txt\n-r ../requirements.txt", "pins/b.txt": "", "own/setup.py": ""})
    write(tmp_path, {"own/.env": ""})
    assert files("# nothing yet\n") is None
    found = archived(files("-r pins/a.txt\n-e ./own[extra]\n"))
    assert sorted(found) == ["own/setup.py", "pins/a.txt", "pins/b.txt", "requirements.txt"]
    assert found["requirements.txt"] == "-r pins/a.txt\n./own[extra]\n"
    with pytest.raises(Refused, match="outside the project"):
        files("-r ../shared.txt")


@pytest.mark.parametrize("settings", [{"memory_mb": 2}, {"processes": -1}, {"cpus": -1}, {"start_timeout": 0}])
def test_impossible_settings_are_refused_by_key(settings):
    with pytest.raises(SettingError) as error:
        Docker(**settings)
    assert [error.value.key] == list(settings)


def test_a_missing_engine_is_refused_with_the_alternative(tmp_path):
    os.environ["DOCKER_HOST"] = f"unix://{tmp_path}/absent"
    with pytest.raises(Refused, match=r"(?s)no Docker engine answers.*sandbox=bubblewrap"):
        asyncio.run(Docker().start(BoxOptions(project=tmp_path, home=tmp_path)))


def test_a_bubblewrap_that_is_missing_or_forbidden_is_refused(tmp_path):
    os.environ["PATH"] = str(tmp_path)
    options = BoxOptions(project=tmp_path, home=tmp_path)
    with pytest.raises(Refused, match="not on PATH"):
        asyncio.run(Bubblewrap().start(options))
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no permission for a namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(Refused, match=r"(?s)no permission for a namespace.*user namespaces"):
        asyncio.run(Bubblewrap().start(options))
