"""Time each command on a model, through the command line and through Python.

Each figure is the faster of two runs, except for calibration, which runs once. The command line's
includes the start of its process. `run` stands beside ONNX Runtime, each with its loading.
"""

import argparse
import os
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import trtforge


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    model, inputs, out = arguments.model, arguments.inputs, scratch / "out"
    feed = dict(np.load(inputs))
    shapes: Any = {name: [(1, *x.shape[1:]), x.shape, x.shape] for name, x in feed.items()}
    ranges = [
        f"--shape={name}=" + ":".join("x".join(map(str, shape)) for shape in each)
        for name, each in shapes.items()
    ]
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")

    def row(name: str, words: list[Any], call: Callable[[], object], runs: int = 2) -> None:
        command = [arguments.trtforge, words[0], model, *ranges, *words[1:]]
        shell = partial(subprocess.run, command, check=True, capture_output=True)
        # An output that is already there would only be compared.
        clear = partial(out.unlink, missing_ok=True)
        times = [min(timeit.repeat(door, clear, number=1, repeat=runs)) for door in (shell, call)]
        print(f"{name:16}" + "".join(f"{time:10.2f}" for time in times), flush=True)

    compiled = partial(trtforge.compile, model, shapes=shapes)
    print(f"{'seconds':16}{'command':>10}{'Python':>10}")
    row("check", ["check"], lambda: trtforge.check(model, shapes=shapes))
    row(
        "build, cold",
        ["build", "-o", out, "--no-cache"],
        lambda: compiled(cache=False).build().save(out),
    )
    row("build, cached", ["build", "-o", out], lambda: compiled().build().save(out))
    row("verify", ["verify"], lambda: compiled().verify())
    row(
        "export",
        ["export", "-o", scratch / "out.onnx"],
        lambda: trtforge.export(model, scratch / "out.onnx", shapes=shapes),
    )
    row("inspect", ["inspect"], lambda: compiled().inspect())
    row(
        "triton",
        ["triton", "-o", scratch / "repository"],
        lambda: trtforge.write_triton_model(model, scratch / "repository", shapes=shapes),
    )
    row(
        "run",
        ["run", "--device=cpu", "--inputs", inputs, "--outputs", scratch / "out.npz"],
        lambda: compiled().run(feed),
    )
    peer = timeit.repeat(
        lambda: onnxruntime.InferenceSession(model).run(None, feed), number=1, repeat=2
    )
    print(f"{'ONNX Runtime':26}{min(peer):10.2f}")
    samples: Any = {"calibrate": arguments.calibrate} if arguments.calibrate else {}
    for precision in ["int8", "int4"] if samples else ["int4"]:
        options = [f"--{name}={value}" for name, value in samples.items()]
        row(
            precision,
            ["check", "--precision", precision, "--no-cache", *options],
            partial(compiled, precision=precision, cache=False, **samples),
            runs=1,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path, help="an .npz file; its first axis is the batch")
    parser.add_argument("--calibrate", type=Path, help="samples; without them, only int4 is timed")
    parser.add_argument("--trtforge", default="trtforge", help="the command")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
