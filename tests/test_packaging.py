import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.commands import QUICK, SHORT_HMC

ROOT = Path(__file__).parents[1]
NETWORK = """
from torch import nn

def normalised():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.LayerNorm(10))
"""


def test_a_wheel_holds_everything_and_runs_from_another_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("bdlrun", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(p.relative_to(source)) for p in source.rglob("*") if p.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected <= {name.replace("bdlrun/conf/", "conf/") for name in wheel.namelist()}
        wheel.extractall(site)

    script = (
        "import sys, bdlrun.settings.conf_folder as c;"
        f"assert str(c.CONF).startswith({str(site)!r});"
        "from bdlrun.cli.main import main; sys.exit(main())"
    )
    # No kernel computes a network of one's own like this, so none is compiled anew for the copy.
    (tmp_path / "network.py").write_text(NETWORK)
    model = ["model=custom", "model.factory=network.py:normalised"]
    arguments = [*QUICK[:-1], *SHORT_HMC, *model, "data_dir=data"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-c", script, *arguments]
    assert "total variation" in subprocess.check_output(
        command, cwd=tmp_path, env=environment, text=True
    )
