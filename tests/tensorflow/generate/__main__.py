"""Writes tests/tensorflow/cases with real TensorFlow: `python tests/tensorflow/generate [NAME...]`.

It needs the packages in xtask/requirements/tensorflow.txt. The tests themselves do not.
"""

import sys

import control_flow  # noqa: F401
import images  # noqa: F401
import operators  # noqa: F401
import saved_models  # noqa: F401
from case import CASES, write

for name in sys.argv[1:] or CASES:
    write(name)
