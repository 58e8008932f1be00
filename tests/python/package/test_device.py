"""Tensors that stay on the GPU. The stand-in delays all work, so a missing wait shows."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import on_stand_in


@pytest.mark.parametrize("scenario", ["ordering", "data_dependent", "refusals"])
def test_on_the_stand_in(scenario):
    script = Path(__file__).with_name("device_scenarios.py")
    subprocess.run([sys.executable, script, scenario], env=on_stand_in(), check=True)
