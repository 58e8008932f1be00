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
from support import linear, model, random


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
    body = (
        "g (int64 i, bool go, float[2] s) => (bool on, float[2] t) { on = Identity(go) t = Sin(s) }"
    )
    endless = model("(int64 n, float[2] x) => (float[2] y)", f'y = Loop<body={body}>(n, "", x)')
    compiled = trtforge.compile(endless)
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
