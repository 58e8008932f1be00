"""A case is a model beside inputs_N.npz and outputs_N.npz, which TensorFlow computed."""

import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

ROOT = Path(__file__).parent.parent / "cases"
CASES = {}
# For some cases, a line of the expect.txt that tests/cases/tensorflow.rs reads.
EXPECTATIONS = {}
# A shape is written with these letters and with numbers. Each data set has its own sizes.
SIZES = [{"n": 1, "h": 7, "w": 8, "t": 3}, {"n": 3, "h": 10, "w": 13, "t": 6}]
random = np.random.default_rng()


def weights(*shape):
    return random.normal(0, 0.5, shape).astype(np.float32)


class Input:
    def __init__(self, shape, dtype="float32", low=-2, high=2):
        self.shape, self.dtype, self.low, self.high = shape.split(), dtype, low, high

    def spec(self, name):
        shape = [int(length) if length.isdigit() else None for length in self.shape]
        return tf.TensorSpec(shape, self.dtype, name)

    def sample(self, sizes):
        shape = [sizes.get(length) or int(length) for length in self.shape]
        draw = random.uniform if self.dtype.startswith("float") else random.integers
        return np.asarray(draw(self.low, self.high, shape)).astype(self.dtype)


def samples(inputs):
    return [{name: own.sample(sizes) for name, own in inputs.items()} for sizes in SIZES]


def save_data(folder, data_sets, run):
    for number, inputs in enumerate(data_sets):
        np.savez_compressed(folder / f"inputs_{number}.npz", **inputs)
        np.savez_compressed(folder / f"outputs_{number}.npz", **run(inputs))


def write(name):
    random.bit_generator.state = np.random.default_rng(list(name.encode())).bit_generator.state
    shutil.rmtree(ROOT / name, ignore_errors=True)
    (ROOT / name).mkdir(parents=True)
    CASES[name](ROOT / name)
    if EXPECTATIONS.get(name):
        (ROOT / name / "expect.txt").write_text(EXPECTATIONS[name] + "\n")


def flat(outputs):
    """A list of tensors under `key` becomes `key_0`, `key_1` and so on."""
    for key, value in outputs.items():
        if isinstance(value, list | tuple):
            yield from ((f"{key}_{index}", own) for index, own in enumerate(value))
        else:
            yield key, value


def save_graph(folder, graph_def, inputs, names):
    graph_def.ClearField("debug_info")
    (folder / "model.pb").write_bytes(graph_def.SerializeToString(deterministic=True))
    # Grappler stays off, so that each node is computed as the graph has it.
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")

        def run(data):
            feeds = {f"{name}:0": value for name, value in data.items()}
            return session.run({name: f"{name}:0" for name in names}, feeds)

        save_data(folder, samples(inputs), run)


def frozen(name=None, control_flow="functions", expect=None, **inputs):
    """Makes a case of a function from tensors to a dict of them.

    Its control flow is written as "functions", is "lowered" from those, or is TensorFlow 1's "v1".
    """

    def register(function):
        EXPECTATIONS[name or function.__name__] = expect

        def named(*tensors):
            outputs = list(flat(function(*tensors)))
            return [tf.identity(value, f"out/{key}") for key, value in outputs]

        def build(folder):
            specs = [own.spec(key) for key, own in inputs.items()]
            if control_flow == "lowered":
                traced = tf.function(named, autograph=False).get_concrete_function(*specs)
                graph = convert_variables_to_constants_v2(traced).graph
                finals = [tensor.op.name for tensor in graph.outputs]
                return save_graph(folder, graph.as_graph_def(), inputs, finals)
            if control_flow == "v1":
                tf.compat.v1.disable_control_flow_v2()
            with tf.Graph().as_default() as graph:
                tensors = [tf.compat.v1.placeholder(s.dtype, s.shape, s.name) for s in specs]
                finals = [tensor.op.name for tensor in named(*tensors)]
            tf.compat.v1.enable_control_flow_v2()
            needed = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), finals)
            return save_graph(folder, needed, inputs, finals)

        CASES[name or function.__name__] = build
        return function

    return register


def saved(name=None, expect=None, **inputs):
    """Makes a case of a function that is given a path and TensorSpecs, and writes a SavedModel."""

    def register(function):
        EXPECTATIONS[name or function.__name__] = expect

        def build(folder):
            path = str(folder / "model")
            function(path, [own.spec(key) for key, own in inputs.items()])
            for unused in ("fingerprint.pb", "keras_metadata.pb"):
                (folder / "model" / unused).unlink(missing_ok=True)
            loaded = tf.saved_model.load(path, ["serve"])

            def run(data):
                tensors = {key: tf.constant(value) for key, value in data.items()}
                return loaded.signatures["serving_default"](**tensors)

            save_data(folder, samples(inputs), run)

        CASES[name or function.__name__] = build
        return function

    return register
