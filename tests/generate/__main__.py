"""Write the cases that tests/cases runs."""

import argparse
import hashlib
import shutil
from pathlib import Path

import decoders
import graphs
import onnx
import onnxruntime
import operator_tests
import race_models
import random_cases
import written


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=12, help="random cases of each kind")
    parser.add_argument("--only", default="", help="write only the random kinds with this prefix")
    parser.add_argument("--graphs", type=int, default=250, help="random graphs of many operators")
    options = parser.parse_args()

    files = sorted(Path(__file__).parent.rglob("*.*"))
    sources = b"".join(path.read_bytes() for path in files if path.suffix in (".py", ".txt"))
    seeded = sources + f"{options} {onnxruntime.__version__}".encode()
    sets = {
        "onnx": (Path(operator_tests.__file__).read_bytes(), operator_tests.write_all),
        "race": (sources, race_models.write_all),
        "decoders": (seeded, decoders.write_all),
        "random": (
            seeded,
            lambda to: random_cases.write_all(to, options.seed, options.count, options.only),
        ),
        "graphs": (
            seeded,
            lambda to: graphs.write_all(to, options.seed * options.graphs, options.graphs),
        ),
        "data_graphs": (
            seeded,
            lambda to: graphs.write_all(
                to, options.seed * options.graphs, options.graphs // 2, "data"
            ),
        ),
        "numeric_graphs": (
            seeded,
            lambda to: graphs.write_all(
                to, options.seed * options.graphs, options.graphs, "numeric"
            ),
        ),
    } | {
        name: (seeded, written.writer(name))
        for name in ("exact", "half", "questions", "workarounds")
    }
    for name, (recipe, write) in sets.items():
        digest = hashlib.sha256(recipe + onnx.__version__.encode()).hexdigest()
        stamp = options.folder / f"{name}.sha256"
        if not stamp.exists() or stamp.read_text() != digest:
            stamp.unlink(missing_ok=True)
            shutil.rmtree(options.folder / name, ignore_errors=True)
            write(options.folder / name)
            stamp.write_text(digest)
    # These are committed, since writing them takes TensorFlow.
    shutil.rmtree(options.folder / "tensorflow", ignore_errors=True)
    shutil.copytree(Path(__file__).parent / "../tensorflow/cases", options.folder / "tensorflow")


main()
