from draft import kind, least


@kind
def recurrent(d):
    name, gates = d.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction = d.pick("forward", "reverse", "bidirectional")
    ways, steps, batch, width, hidden = (
        1 + (direction == "bidirectional"),
        d.length(),
        d.length(),
        3,
        d.int(1, 4),
    )

    def optional(*shape):
        return d.weights(shape, low=-1, high=1) if d.chance() else ""

    weights = [d.weights([ways, gates * hidden, n], low=-1, high=1) for n in (width, hidden)]
    lengths = d.input([batch], "int32", low=1, high=least(steps)) if d.chance() else ""
    rest = [optional(ways, 2 * gates * hidden), lengths, optional(ways, batch, hidden)]
    options = {"direction": direction, "hidden_size": hidden, "clip": d.pick(None, None, 0.8)}
    if name == "LSTM":
        rest += [optional(ways, batch, hidden), optional(ways, 3 * hidden)]
        options["input_forget"] = d.pick(0, 0, 1)
    elif name == "GRU":
        options["linear_before_reset"] = d.flag()
    if d.chance(0.3):
        choices = ("Relu", "Softsign", "Sigmoid", "Tanh")
        options["activations"] = [d.pick(*choices) for _ in range(ways * max(gates - 1, 1))]
    x = d.input([steps, batch, width], low=-1, high=1)
    d.node(name, x, *weights, *rest, outputs=2 + (name == "LSTM"), **options)


@kind
def fourier_transform(d):
    d.opset, is_complex = 20, d.chance()
    length = d.pick(d.length(1, 9), d.length(1, 9), d.pick(64, 397, 1024, 1500, 2053))
    x = d.input([d.length(1, 2), length, d.int(1, 2), 1 + is_complex])
    size = d.pick("", "", d.constant(d.int(1, 12)))
    inverse = d.flag() * is_complex
    # ONNX Runtime's transform is less precise than the tolerance on long signals.
    d.use_reference = True
    d.node("DFT", x, size, d.constant(1), inverse=inverse, onesided=d.flag() * (not is_complex))


@kind
def short_time_fourier_transform(d):
    size = d.pick(4, 6, 16)
    x, step = d.input([d.length(1, 2), d.length(20, 40), 1]), d.constant(d.int(1, 5))
    d.node("STFT", x, step, d.pick("", d.weights([size])), d.constant(size), onesided=d.flag())
