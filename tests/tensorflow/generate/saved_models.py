"""SavedModels from Keras 3, Keras 2, tf.Module and TensorFlow 1's builder."""

from functools import partial

import keras
import tensorflow as tf
import tf_keras
from case import Input, saved, weights

IMAGE, TOKENS = Input("n h w 3"), Input("n t", "int32", 0, 9)


def export(library, build, path, specs):
    library.utils.set_random_seed(0)
    inputs = [
        library.Input(spec.shape[1:], dtype=spec.dtype.name, name=spec.name) for spec in specs
    ]
    model = library.Model(inputs, build(library.layers, *inputs))
    # As they start, biases and statistics would hide a mistake.
    for variable in model.weights:
        if len(variable.shape) == 1 and "seed" not in variable.name:
            variable.assign(weights(*variable.shape) ** 2 + 0.5)
    archive = library.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", lambda *x: model(list(x), training=False), specs)
    archive.write_out(path)


def convolutional(layers, image):
    """Channels-last from end to end, with what is usual between convolutions."""
    x = layers.Conv2D(4, 3, padding="same")(layers.Rescaling(0.5, 0.1)(image))
    x = skip = layers.ReLU(6)(layers.BatchNormalization()(x))
    x = layers.DepthwiseConv2D(3)(layers.ZeroPadding2D(1)(x))
    gate = layers.Reshape([1, 1, 4])(layers.GlobalAveragePooling2D()(x))
    x = layers.Multiply()([x, layers.Conv2D(4, 1, activation="sigmoid")(gate)])
    x = layers.Add()([skip, layers.Conv2D(4, 3, padding="same", dilation_rate=2)(x)])
    x = layers.Concatenate()([layers.PReLU(shared_axes=[1, 2])(x), image])
    x = layers.SeparableConv2D(4, 3, activation="swish")(layers.Dropout(0.5)(x))
    x = layers.UpSampling2D()(layers.MaxPooling2D()(x))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.AveragePooling2D(3, padding="same")(x))
    x = layers.Conv2DTranspose(3, 3, 2, "same", activation="gelu")(x)
    return {"mask": layers.Conv2D(2, 1, activation="softmax")(layers.Cropping2D(1)(x))}


def sequential(layers, tokens):
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    x = layers.GRU(4, return_sequences=True)(x)
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    line = layers.Conv1D(2, 2, padding="causal", dilation_rate=2)(x)
    return {"last": layers.LSTM(3, go_backwards=True)(x), "line": layers.Dense(2, "gelu")(line)}


def decoder(layers, tokens, state):
    """Nothing in the model says that its two inputs have one batch size."""
    x = layers.Embedding(9, 3, mask_zero=True)(tokens)
    x, last = layers.GRU(3, return_sequences=True, return_state=True)(x, initial_state=state)
    return {"last": layers.Bidirectional(layers.SimpleRNN(2))(x), "state_out": last}


for version, library in {"keras3": keras, "keras2": tf_keras}.items():
    for build, inputs in (
        (convolutional, {"image": IMAGE}),
        (sequential, {"tokens": TOKENS}),
        (decoder, {"tokens": TOKENS, "state": Input("n 3")}),
    ):
        expect = "no-transpose-between-convolutions" if build is convolutional else None
        saved(f"{version}_{build.__name__}", expect, **inputs)(partial(export, library, build))


@saved(x=Input("n 3"))
def signatures(path, specs):
    """Besides the default: `negated`, one that keeps state, and one that nothing converts."""
    module = tf.Module()
    # Only the saver can tell two variables of one name apart.
    module.first, module.second = (tf.Variable(weights(3), name="same") for _ in range(2))
    functions = {
        "serving_default": lambda x: {"y": x * module.first + module.second, "x": x},
        "negated": lambda x: {"z": -x},
        "stateful": lambda x: {"total": module.first.assign_add(x[0])},
        "unknown": lambda x: {"y": tf.math.lgamma(tf.math.digamma(x + 9) * module.first)},
    }
    traced = {name: tf.function(own, input_signature=specs) for name, own in functions.items()}
    tf.saved_model.save(module, path, traced)


@saved(x=Input("n 3"))
def tensorflow1(path, specs):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, specs[0].shape)
        kernel = v1.Variable(weights(3, 2), use_resource=False)
        scale = v1.placeholder_with_default(v1.Variable(weights(2)), [2])
        session.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": x @ kernel * scale})
        builder = v1.saved_model.Builder(path)
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
        builder.add_meta_graph(["serve", "gpu"], {"on_gpu": signature})
        builder.save()
