"""Installation from a wheel, from a git URL, and as a directory of any name."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from PIL import Image
from ultrastyle.cli.demo import DEMO_CONTENT, DEMO_STYLE
from ultrastyle.comfyui.headless.download import find_comfyui
from ultrastyle.comfyui.headless.workspace import PACK_DIRECTORY
from ultrastyle.comfyui.version import MINIMUM_VERSION
from ultrastyle.dependencies import MINIMUM_VERSIONS
from ultrastyle.nodes.extension import NODE_CLASSES

PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]
LIST_CUSTOM_NODES = """
import asyncio, json, sys
from pathlib import Path
from ultrastyle.comfyui.headless.executor import import_comfyui
import_comfyui(Path(sys.argv[1]), ["--cpu", "--base-directory", sys.argv[2]])
import nodes
asyncio.run(nodes.init_external_custom_nodes())
print(json.dumps([*nodes.NODE_CLASS_MAPPINGS]))
"""


def run_process(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_nodes_load(base_directory):
    output = run_process(sys.executable, "-c", LIST_CUSTOM_NODES, find_comfyui(), base_directory)
    node_ids = {node_class.GET_SCHEMA().node_id for node_class in NODE_CLASSES}
    assert node_ids <= set(json.loads(output.splitlines()[-1]))


@pytest.fixture
def repository(tmp_path):
    """A git repository of the working tree's current files."""
    ignore = shutil.ignore_patterns(".*", "out", "node_modules", "__pycache__", "*.egg-info")
    path = shutil.copytree(PACK_DIRECTORY, tmp_path / "repository", ignore=ignore)
    run_process("git", "init", path)
    run_process("git", "add", ".", cwd=path)
    run_process("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=path)
    return path


def install_in_venv(directory, requirement):
    """Returns the environment's interpreter and the installed package's directory."""
    builder = venv.EnvBuilder()
    builder.create(directory)
    python = Path(builder.ensure_directories(directory).env_exe)
    # Adds ComfyUI's requirements without the import hook of the editable install.
    [site_packages] = directory.glob("**/site-packages")
    (site_packages / "comfyui.pth").write_text("\n".join(site.getsitepackages()))
    run_process(
        python, *PIP, "install", "--ignore-installed", "--no-compile", *OFFLINE, requirement
    )
    return python, site_packages / "ultrastyle"


def read_tree(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_a_wheel_and_a_git_url_install_the_same_working_pack(
    miniature, command_environment, repository, tmp_path
):
    _, git_package = install_in_venv(tmp_path / "git", f"git+{repository.as_uri()}")
    run_process(sys.executable, *PIP, "wheel", *OFFLINE, repository)
    python, package = install_in_venv(tmp_path / "wheel", *tmp_path.glob("*.whl"))
    assert read_tree(package) == read_tree(git_package)
    for name in ("examples", "web"):
        assert read_tree(package / name) == read_tree(PACK_DIRECTORY / name)
    shutil.rmtree(repository)

    program, comfyui = python.with_name("ultrastyle"), tmp_path / "My ComfyUI"
    pair = ["--content", DEMO_CONTENT, "--style", DEMO_STYLE, "--out=result.png"]
    run_process(program, "stylize", *pair, "--resolution=64", "--sse-steps=2", "--steps=2")
    with Image.open("result.png") as image:
        assert len(image.getcolors(64 * 64)) > 100
    (comfyui / "custom_nodes").mkdir(parents=True)
    assert "Linked" in run_process(program, "install", comfyui)
    assert "already installed" in run_process(program, "install", comfyui)
    assert [path.resolve() for path in comfyui.glob("custom_nodes/*")] == [package]
    assert_nodes_load(comfyui)


def test_the_registry_files_load_under_any_directory_name(run_command, repository, tmp_path):
    for line in (PACK_DIRECTORY / ".comfyignore").read_text().splitlines():
        if line.endswith("/"):
            shutil.rmtree(repository / line, ignore_errors=True)
    (tmp_path / "custom_nodes").mkdir()
    repository.rename(tmp_path / "custom_nodes/Ultra Style-0.2.0 絵")
    assert_nodes_load(tmp_path)
    assert "another copy of UltraStyle" in run_command("install", tmp_path).stderr
    assert "has no custom_nodes" in run_command("install", tmp_path / "custom_nodes").stderr


def test_the_requirements_change_no_installed_package():
    path = PACK_DIRECTORY / "requirements.txt"
    options = ["--dry-run", "--no-index", "--report=-", "-r", path]
    assert json.loads(run_process(sys.executable, *PIP, "install", *options))["install"] == []
    minimums = {f"{name}>={version}" for name, version in MINIMUM_VERSIONS.items()}
    assert set(path.read_text().split()) == {"accelerate", *minimums}
    pyproject = (PACK_DIRECTORY / "pyproject.toml").read_text(encoding="utf-8")
    assert f'requires-comfyui = ">={MINIMUM_VERSION}"' in pyproject
