import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("name", "printed"), [("parallel_block_layer", "] -> ["), ("policy_gradient", "reward rose")])
def test_the_example_learns_its_task(name, printed, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))  # It asserts its own result.
    assert printed in capsys.readouterr().out
