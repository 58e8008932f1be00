"""Tensors that stay on the GPU. The stand-in delays all work, so a missing wait shows."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import on_stand_in

SCENARIOS = """ordering current_device frameworks_own_tensors in_a_graph data_dependent refusals
refits"""


@pytest.mark.parametrize("scenario", SCENARIOS.split())
def test_on_the_stand_in(scenario):
    script = Path(__file__).with_name("device_scenarios.py")
    environment = {**on_stand_in(), "STAND_IN_GPUS": "89,89", "STAND_IN_LOG": "log"}
    subprocess.run([sys.executable, script, scenario], env=environment, check=True)
