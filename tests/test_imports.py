"""What `lint-imports` cannot say. It checks the order of the packages."""

import subprocess
import sys
from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


@pytest.fixture(scope="module")
def imports():
    """Those inside functions, and those made only for types, count too."""
    graph = grimp.build_graph("bdlrun", cache_dir=None)
    return {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}


def test_no_files_import_each_other_in_a_circle(imports):
    TopologicalSorter(imports).prepare()
    with pytest.raises(CycleError):
        TopologicalSorter(imports | {"bdlrun.core.network.slots": {"bdlrun.sampling"}}).prepare()


def test_help_and_a_mistyped_key_do_not_wait_for_torch(tmp_path):
    code = """
import sys
from bdlrun.cli.main import main
commands = "--help", "sede=1", "method.budgte=1", "method=sgld method.lrr=1", "prior=laplase"
commands += ("compare method.x=1",)
assert [main(each.split()) for each in commands] == [0, 2, 2, 2, 2, 2]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
