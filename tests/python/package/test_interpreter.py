"""The interpreter stays alive and responsive while the driver works."""

import logging
import os
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import trtforge
from support import linear, model, python, random

BODY = "g (int64 i, bool go, float[2] s) => (bool on, float[2] t) { on = Identity(go) t = Sin(s) }"
ENDLESS = "(int64 n, float[2] x) => (float[2] y)", f'y = Loop<body={BODY}>(n, "", x)'


@contextmanager
def on_message(logger, action):
    """Calls `action` at each message of a logger."""
    handler = logging.Handler()
    handler.emit = lambda record: action(record.getMessage())
    logger = logging.getLogger(logger)
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def builders():
    lists = Path("/proc/self/task").glob("*/children")
    return [int(child) for listed in lists for child in listed.read_text().split()]


def test_another_thread_runs_and_interrupts_an_endless_evaluation():
    compiled = trtforge.compile(model(*ENDLESS))
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        compiled(np.int64(2**31 - 1), random(2))
    assert time.monotonic() - start < 5
    np.testing.assert_allclose(compiled(np.int64(1), random(2)), np.sin(random(2)), atol=1e-6)


def test_ctrl_c_ends_a_build_and_its_process():
    compiled, stopped = trtforge.compile(linear(), dims={"batch": 2}), []

    def hang_and_interrupt(_):
        if not stopped:
            stopped.extend(builders())
            os.kill(stopped[0], signal.SIGSTOP)
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()

    with on_message("trtforge.tensorrt", hang_and_interrupt), pytest.raises(KeyboardInterrupt):
        compiled.build()
    assert not builders()
    assert not compiled.build().report["cached"]


def test_a_crash_of_the_builder_is_an_exception():
    compiled = trtforge.compile(linear(), dims={"batch": 2}, cache=False)

    def crash(_):
        for builder in builders():
            os.kill(builder, signal.SIGSEGV)

    with on_message("trtforge.tensorrt", crash), pytest.raises(trtforge.TensorRTError):
        compiled.build()
    assert compiled.build().report["engine_bytes"]


def test_threads_share_a_model():
    compiled, results = trtforge.compile(linear(), dims={"batch": (1, 4, 8)}), {}

    def work(rows):
        results[rows] = [compiled(random(rows, 32))[0] for _ in range(50)]

    threads = [threading.Thread(target=work, args=[rows]) for rows in range(1, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for rows in range(1, 9):
        np.testing.assert_array_equal(results[rows], [compiled(random(rows, 32))[0]] * 50)


def test_ctrl_c_reaches_a_call_that_waits_for_its_turn():
    script = f"""
import os, signal, threading, time, numpy as np, trtforge
from support import model, random
compiled = trtforge.compile(model(*{ENDLESS!r}))
compiled(np.int64(1), random(2))
threading.Thread(target=compiled, args=[np.int64(2**31 - 1), random(2)], daemon=True).start()
time.sleep(0.5)
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    compiled(np.int64(1), random(2))
except KeyboardInterrupt:
    os._exit(7)
"""
    assert python(script).returncode == 7


@pytest.mark.parametrize(
    "options", ["", "fallback=True, keep_out_ops='MatMul', min_segment_size=1"]
)
def test_a_forked_child_runs_builds_and_ends(options):
    script = f"""
import os, sys, numpy as np, trtforge
from support import model, random
w, x = random(512, 512), random(256, 512)
source = model("(float[256, 512] x) => (float[256, 512] y)", "p = MatMul(x, w) y = Relu(p)", w=w)
compiled = trtforge.compile(source, cache=False, {options})
expected, _ = compiled(x), compiled.build()
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
assert np.array_equal(compiled(x), expected) and compiled.build().report["engine_bytes"]
del compiled
"""
    finished = python(script)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("closed", [[1], [2], [0, 1, 2]])
def test_an_engine_is_whole_with_standard_streams_closed(closed):
    script = f"""
import os, trtforge
from support import linear
[os.close(number) for number in {closed}]
trtforge.compile(linear(), dims={{"batch": 2}}).build().save("engine")
"""
    assert python(script).returncode == 0
    assert Path("engine").read_bytes()[1:4] == b"trt"


def test_samples_that_a_killed_process_left_go_with_the_next(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = """
import os, trtforge
from support import linear, random
def samples():
    yield from (random(8, 32, seed=seed) for seed in range(8))
    {}
trtforge.compile(linear(), dims={{"batch": 8}}, precision="int8", calibrate=samples())
"""
    python(script.format("os.kill(os.getpid(), 9)"))
    assert [*tmp_path.glob(".trtforge-scratch-*/*/*")]
    assert python(script.format("")).returncode == 0
    assert not [*tmp_path.glob(".trtforge-scratch-*")]
