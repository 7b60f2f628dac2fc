"""The README's example, the command, and the package installed outside the checkout."""

import os
import re
import site
import sys
import venv
from pathlib import Path

import pytest

import moefuse
from families import save_model
from support import REPOSITORY, run


def examples(page, tmp_path, device):
    """A page's Python, with a small checkpoint in place of each hub id."""
    folder = save_model("qwen3_moe", tmp_path / "model", hidden_size=2048, num_hidden_layers=4, num_experts=4)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL))
    code = re.sub(r'"[\w-]+/[\w.-]+"', repr(str(folder)), code).replace('"cuda"', repr(device))
    return code + "\nassert y.isfinite().all() and y.any()"


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_documented_examples(tmp_path, device, page):
    names = {}
    exec(examples(page, tmp_path, device), names)
    assert isinstance(names["layer"], moefuse.MoE)


def test_the_command_starts_without_torch(python):
    code = "import sys; sys.modules['torch'] = None; import moefuse_command; moefuse_command.main()"
    assert moefuse.__version__ in run(python, "-c", code, "--version")


def test_the_package_carries_its_own_libraries():
    package = Path(moefuse.__file__).parent
    for binary in (*package.glob("_native*.so"), package / "bin" / "moefuse"):
        paths = re.findall(r"lib(?:moefuse|fmt|hwy)\S* => (\S+)", run("ldd", binary))
        assert paths
        assert all(Path(path).resolve().is_relative_to(package.resolve()) for path in paths)


@pytest.mark.wheel
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, python, source):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": environment}
    requirement = f"git+{REPOSITORY.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=REPOSITORY).strip()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY, **options)
        (requirement,) = tmp_path.glob("moefuse-*.whl")
        assert ("-cp312-abi3-" in requirement.name) == (sys.version_info >= (3, 12))
        assert requirement.stat().st_size < 50e6

    # The new environment borrows this one's torch.
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    programs = tmp_path / "venv" / "bin"
    run(programs / "python", "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, **options)

    run(programs / "moefuse", "demo", **options)
    check = f"\nassert moefuse.__file__.startswith({str(packages)!r})"
    run(programs / "python", "-c", examples("README.md", tmp_path, moefuse.available_devices()[-1]) + check, **options)
