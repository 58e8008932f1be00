"""A small decoder in each spelling of its cache, with the tokens that ONNX Runtime generates."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

WORDS, POSITIONS, HEADS, SHARED, WIDTH, LAYERS = 40, 64, 4, 2, 16, 2
CAPACITY, NEW_TOKENS = 24, 12
PROMPTS = [[7], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]]
LOWEST = np.finfo(np.float32).min


class Decoder:
    """Calling it adds a node. Numbers, lists and arrays among the operands become constants."""

    def __init__(self, shared=SHARED, past="past"):
        self.rng, self.shared, self.past = np.random.default_rng(0), shared, past
        self.nodes, self.constants, self.outputs = [], [], []
        lengths = {"input_ids": "tokens", "attention_mask": "total", "position_ids": "tokens"}
        self.inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length])
            for name, length in lengths.items()
        ]

    def __call__(self, operator, *operands, outputs=None, **attributes):
        domain, _, operator = operator.rpartition("::")
        outputs = outputs or [f"v{len(self.nodes)}"]
        inputs = [*map(self.operand, operands)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def operand(self, value):
        if isinstance(value, str):
            return value
        array, name = np.asarray(value), f"c{len(self.constants)}"
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def linear(self, x, inputs, outputs):
        return self("MatMul", x, self.rng.normal(0, 1.5 * inputs**-0.5, (inputs, outputs)))

    def caches(self, layer):
        """The names of a layer's past keys and values, and of its present ones."""
        past, present = (
            [f"{at}.{layer}.{x}" for x in ("key", "value")] for at in ("past", "present")
        )
        shape = ["batch", self.shared, self.past, WIDTH]
        self.inputs += [helper.make_tensor_value_info(x, TensorProto.FLOAT, shape) for x in past]
        self.outputs += present
        return past, present

    def split(self, x):
        return self("Transpose", self("Reshape", x, [0, 0, -1, WIDTH]), perm=[0, 2, 1, 3])

    def join(self, x):
        return self("Reshape", self("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, HEADS * WIDTH])

    def length(self, x, axis):
        return self("Gather", self("Shape", x), axis)

    def distances(self, keys):
        """From each new token back to each key."""
        total = self.length(keys, 2)
        queries = self("Range", self("Sub", total, self.length("input_ids", 1)), total, 1)
        return self("Sub", self("Unsqueeze", queries, [1]), self("Range", 0, total, 1))

    def visible(self, distances):
        given = self("Cast", self("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
        return self("And", self("GreaterOrEqual", distances, 0), given)

    def repeated(self, cache):
        copies = self("Expand", self("Unsqueeze", cache, [2]), [1, 1, HEADS // SHARED, 1, 1])
        batch, rows = (self("Shape", cache, start=at, end=at + 1) for at in (0, 2))
        return self("Reshape", copies, self("Concat", batch, [HEADS], rows, [WIDTH], axis=0))

    def model(self, attend):
        size = HEADS * WIDTH
        words, places = (self.rng.normal(0, 1, (rows, size)) for rows in (WORDS, POSITIONS))
        x = self("Add", self("Gather", words, "input_ids"), self("Gather", places, "position_ids"))
        for layer in range(LAYERS):
            parts = [self.linear(x, size, n * WIDTH) for n in (HEADS, self.shared, self.shared)]
            attended = self.linear(attend(self, *parts, *self.caches(layer)), size, size)
            x = self("LayerNormalization", self("Add", x, attended), np.ones(size))
        self("Identity", self.linear(x, size, WORDS), outputs=["logits"])
        names = ["logits", *self.outputs]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def in_pieces(weights_of):
    def attend(d, query, key, value, past, present):
        parts = zip(past, (key, value), present, strict=True)
        keys, values = (d("Concat", a, d.split(b), axis=2, outputs=[c]) for a, b, c in parts)
        transposed = d("Transpose", d.repeated(keys), perm=[0, 1, 3, 2])
        scores = d("Mul", d("MatMul", d.split(query), transposed), WIDTH**-0.5)
        return d.join(d("MatMul", weights_of(d, scores, d.distances(keys)), d.repeated(values)))

    return attend


def lowest_mask(d, scores, distances):
    return d("Softmax", d("Add", scores, d("Where", d.visible(distances), 0.0, LOWEST)))


def guarded(d, scores, distances):
    weights = d("Softmax", d("Add", scores, d("Where", d.visible(distances), 0.0, -np.inf)))
    return d("Where", d("IsNaN", weights), 0.0, weights)


def window_slopes_and_cap(d, scores, distances):
    slopes = np.linspace(-0.5, -0.1, HEADS).reshape(-1, 1, 1)
    bias = d("Mul", d("Cast", distances, to=TensorProto.FLOAT), slopes)
    capped = d("Add", d("Mul", d("Tanh", d("Div", scores, 3.0)), 3.0), bias)
    visible = d("And", d.visible(distances), d("Less", distances, 5))
    return d("Softmax", d("Where", visible, capped, LOWEST))


def attention(d, query, key, value, past, present):
    outputs, heads = [f"{query}.attended", *present], {"q_num_heads": HEADS, "kv_num_heads": SHARED}
    return d("Attention", query, key, value, "", *past, is_causal=1, outputs=outputs, **heads)


def group_query(d, query, key, value, past, present):
    counts = d("Sub", d("ReduceSum", "attention_mask", [1], keepdims=0), 1)
    lengths = [d("Cast", x, to=TensorProto.INT32) for x in (counts, d.length("attention_mask", 1))]
    named = {"outputs": [f"{query}.attended", *present], "num_heads": HEADS, "kv_num_heads": SHARED}
    return d("com.microsoft::GroupQueryAttention", query, key, value, *past, *lengths, **named)


def multi_head(d, query, key, value, past, present):
    named = {"outputs": [f"{query}.attended", *present], "num_heads": HEADS, "unidirectional": 1}
    return d("com.microsoft::MultiHeadAttention", query, key, value, "", "", "", *past, **named)


def scatter(d, query, key, value, past, present):
    starts, parts = (
        d("Gather", "position_ids", 0, axis=1),
        zip(past, (key, value), present, strict=True),
    )
    keys, values = (d("TensorScatter", a, d.split(b), starts, outputs=[c]) for a, b, c in parts)
    visible = d("LessOrEqual", np.arange(CAPACITY), d("Unsqueeze", "position_ids", [1, 3]))
    return d.join(d("Attention", d.split(query), keys, values, visible))


def generated(path, decoder, prompt):
    quiet = onnxruntime.SessionOptions()
    quiet.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, quiet)
    rows = 0 if decoder.past == "past" else decoder.past
    caches = [np.zeros((1, decoder.shared, rows, WIDTH), np.float32)] * (2 * LAYERS)
    tokens, start = [*prompt], 0
    while len(tokens) < len(prompt) + NEW_TOKENS:
        given = [tokens[start:], [1] * len(tokens), range(start, len(tokens))]
        values = [np.array([row], np.int64) for row in given] + caches
        feeds = {x.name: value for x, value in zip(decoder.inputs, values, strict=True)}
        logits, *caches = session.run(None, feeds)
        start, tokens = len(tokens), [*tokens, int(logits[0, -1].argmax())]
    return tokens[len(prompt) :]


def write_all(folder):
    spellings = {
        "concat": (Decoder(), in_pieces(lowest_mask)),
        "guarded": (Decoder(), in_pieces(guarded)),
        "window_slopes_and_cap": (Decoder(), in_pieces(window_slopes_and_cap)),
        "attention": (Decoder(), attention),
        "group_query": (Decoder(), group_query),
        "multi_head": (Decoder(shared=HEADS), multi_head),
        "scatter": (Decoder(past=CAPACITY), scatter),
    }
    for name, (decoder, attend) in spellings.items():
        (folder / name).mkdir(parents=True)
        onnx.save(decoder.model(attend), path := folder / name / "model.onnx")
        pairs = [[prompt, generated(path, decoder, prompt)] for prompt in PROMPTS]
        (folder / name / "tokens.json").write_text(json.dumps(pairs))
