"""What an installation of jengine holds. check_install makes the environment for these tests."""

import importlib.metadata
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import jengine
from jengine.model import Family

ROOT = Path(__file__).parent.parent


def test_this_is_an_installed_copy_without_pytorch():
    assert Path(jengine.__file__).is_relative_to(sys.prefix) and importlib.util.find_spec("torch") is None


def test_it_ships_both_packages_whole_with_their_types_and_the_licence_and_nothing_else():
    files = {path.as_posix() for path in importlib.metadata.files("jengine") if "__pycache__" not in path.parts}
    about = {name for name in files if name.partition("/")[0].endswith(".dist-info")}
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in (ROOT / "jengine", ROOT / "models/jengine_models")
        for path in package.rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert files - about == sources | {"../../../bin/jengine"}
    assert {"jengine/py.typed", "jengine_models/py.typed"} <= files
    assert any(name.endswith("/LICENSE") for name in about)


def test_help_imports_no_heavy_library(tmp_path):
    (tmp_path / "probe.py").write_text(
        "import atexit, sys\n"
        "before = set(sys.modules)\n"
        "atexit.register(lambda: print(*(name for name in sys.modules.keys() - before if name[0] != '_')))\n"
        "import jengine.__main__\n"
    )
    printed = subprocess.check_output([sys.executable, tmp_path / "probe.py", "--help"], text=True)
    usage, *_, modules = printed.splitlines()
    libraries = {name.partition(".")[0] for name in modules.split()} - sys.stdlib_module_names
    assert usage.startswith("usage: jengine") and libraries == {"jengine", "lazy_loader", "tqdm"}


def test_the_command_starts():
    usage = subprocess.check_output([Path(sys.executable).with_name("jengine"), "--help"], text=True)
    assert usage.startswith("usage: jengine")


def test_every_family_loads_from_its_entry_point():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["jengine.models"]
    families = {point.name: point.load() for point in importlib.metadata.entry_points(group="jengine.models")}
    assert families.keys() == declared.keys()
    assert all(isinstance(family, Family) for family in families.values())
