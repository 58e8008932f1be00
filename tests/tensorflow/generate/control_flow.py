"""The same conditionals and loops in each of the three forms that a graph can have them in."""

import tensorflow as tf
from case import Input, frozen, weights

INPUTS = {"x": Input("t n 3"), "k": Input("", "int32", 1, 4)}


def conditionals(x, k):
    def nested():
        inner = tf.cond(x[0, 0, 0] > 0, lambda: tf.sin(x), lambda: tf.cos(x))
        return inner, tf.cond(k > 2, lambda: 1.0, lambda: 2.0)

    def doubled():
        return tf.while_loop(lambda i, _: i < k, lambda i, y: (i + 1, y * 2), (0, x))[1]

    is_long = tf.shape(x)[0] > 4
    first = tf.cond(is_long, lambda: x + 1, lambda: x * 3)
    return {
        "nested": [*tf.cond(k > 1, nested, lambda: (x, 0.0)), *tf.cond(k < 2, nested, nested)],
        "in_turn": tf.cond(is_long, lambda: -first, lambda: first),
        "constant": tf.cond(tf.constant(False), lambda: x, lambda: x + 2),
        "with_loop": tf.cond(is_long, doubled, lambda: x),
    }


def loops(x, k):
    w, steps = weights(3, 3), tf.shape(x)[0]

    def written(place, read_back=False):
        def step(i, items):
            item = x[i] + items.read(0) if read_back else x[i] * 2
            return i + 1, items.write(place(i), item)

        items = tf.TensorArray(tf.float32, steps, clear_after_read=False)
        start = (1, items.write(0, x[0])) if read_back else (0, items)
        return tf.while_loop(lambda i, _: i < steps, step, start)[1].stack()

    def grown(i, items):
        return i + 1, items.write(i, x[i, :, 0])

    def halved(i, y):
        return i + 1, tf.cond(i % 2 > 0, lambda: y / 2, lambda: y * 0.75)

    growing, more = (tf.TensorArray(tf.float32, 0, dynamic_size=True) for _ in range(2))
    return {
        "scan": tf.scan(lambda state, row: tf.tanh(state @ w + row), x),
        "backwards": written(lambda i: steps - 1 - i),
        "read_back": written(lambda i: i, read_back=True),
        "grown": tf.while_loop(lambda i, _: i < steps, grown, (0, growing))[1].stack(),
        "grown_twice": more.write(0, x[0]).write(1, x[1]).stack(),
        "nested": tf.map_fn(lambda rows: tf.map_fn(lambda row: row * row[0], rows), x),
        "until": list(tf.while_loop(lambda _, y: tf.reduce_max(y) > 0.2, halved, (0, x))),
        "never": tf.while_loop(lambda i: i > 9, lambda i: [i + 1], [k])[0],
    }


for form in ("functions", "lowered", "v1"):
    frozen(f"conditionals_{form}", form, **INPUTS)(conditionals)
    frozen(f"loops_{form}", form, **INPUTS)(loops)


@frozen(**INPUTS)
def calls(x, k):
    @tf.function(autograph=False)
    def best(x):
        tf.debugging.assert_less(x, 9.0)
        return tf.math.top_k(x, 2)

    @tf.function(autograph=False)
    def twice(x):
        return best(x).indices, best(-x).values

    branches = [lambda: x, lambda: -x, lambda: x * x]
    return {
        "called": list(twice(x)),
        "case": [tf.switch_case(k + offset, branches) for offset in (-3, -1, 0)],
    }
