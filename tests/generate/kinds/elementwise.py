import numpy as np
from draft import EVERY_TYPE, FLOATS, INTEGERS, NUMBERS, element_type, kind


@kind
def unary(d):
    operators = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg
        Reciprocal Round Sin Sinh Sqrt Tan"""
    d.node(d.pick(*operators.split()), d.input(d.shape(0, empty=True), wild=True))


@kind
def unary_integer(d):
    x = d.input(d.shape(0), d.pick(*INTEGERS, "uint64"), wild=True)
    d.node(d.pick("Abs", "Neg", "Sign", "Relu"), x)


@kind
def is_inf(d):
    x = d.input(d.shape(), wild=True)
    d.node("IsInf", x, detect_negative=d.flag(), detect_positive=d.flag())


@kind
def activation(d):
    operator, attributes = d.pick(
        *((name, []) for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish")),
        *((name, ["alpha"]) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        ("Selu", ["alpha", "gamma"]),
        ("HardSigmoid", ["alpha", "beta"]),
    )
    x = d.input(d.shape(0, empty=True), d.pick(*FLOATS))
    d.node(operator, x, **{name: d.float(0.1, 2) for name in attributes if d.chance()})


@kind
def clip(d):
    dtype = d.pick(*NUMBERS)
    x = d.input(d.shape(empty=True), dtype)
    d.node("Clip", x, *(d.weights([], dtype) if d.chance(0.7) else "" for _ in range(2)))


def operands(d, dtype, **bounds):
    shape = d.shape(0, empty=True)
    pair = [d.input(shape, dtype, **bounds), d.weights(d.broadcastable(shape), dtype, **bounds)]
    return pair[:: d.pick(1, -1)]


@kind
def arithmetic(d):
    d.node(d.pick("Add", "Sub", "Mul"), *operands(d, d.pick(*NUMBERS, "uint64"), wild=True))


@kind
def extreme(d):
    d.node(d.pick("Max", "Min"), *operands(d, d.pick(*NUMBERS, "uint64"), wild=True))


@kind
def comparison(d):
    operator = d.pick("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    d.node(operator, *operands(d, d.pick(*NUMBERS, "uint64"), wild=d.chance()))


def dividend_and_divisor(d, dtype):
    def nonzero(sizes, _):
        values = d.values(sizes, dtype, wild=d.chance())
        return np.where((values == 0) | (values == -1), 3, values)

    shape = d.shape(0)
    return d.input(shape, dtype, wild=True), d.input(d.broadcastable(shape), dtype, nonzero)


@kind
def divide(d):
    d.node("Div", *dividend_and_divisor(d, d.pick(*NUMBERS)))


@kind
def power(d):
    shape, dtype = d.shape(0), d.pick("float32", "int32", "int64")
    # 3^33 is above 2^52, where only integer arithmetic or float64 is exact.
    highest = {"float32": 4, "int32": 19, "int64": 33}[dtype]
    exponent = d.weights(d.broadcastable(shape), d.pick("int32", "int64"), low=0, high=highest)
    if d.chance(0.3):
        exponent = d.node("Cast", exponent, to=element_type("float32"))
    d.node("Pow", d.input(shape, dtype, low=-3, high=3), exponent)


@kind
def logic(d):
    d.node("Not", d.node(d.pick("And", "Or", "Xor", "Equal"), *operands(d, "bool")))


@kind
def variadic(d):
    shape = d.shape(0)
    inputs = [d.input(d.broadcastable(shape)) for _ in range(d.int(1, 4))]
    d.node(d.pick("Sum", "Mean", "Max", "Min"), *inputs)


@kind
def where(d):
    shape, dtype = d.shape(0, empty=True), d.pick(*NUMBERS)
    choices = [d.weights(d.broadcastable(shape), dtype, wild=True) for _ in range(2)]
    d.node("Where", d.input(d.broadcastable(shape), "bool"), *choices)


@kind
def parametric_relu(d):
    shape, dtype = d.shape(), d.pick(*FLOATS, "int32")
    d.node("PRelu", d.input(shape, dtype), d.weights(d.broadcastable(shape), dtype))


@kind
def cast(d):
    source, target = d.pick(*EVERY_TYPE), d.pick(*EVERY_TYPE)
    # A float outside an integer type's range has no defined result.
    is_limited = source.startswith("float") and "int" in target
    bounds = {"low": 0, "high": 127} if is_limited else {"wild": True}
    d.node("Cast", d.input(d.shape(0, empty=True), source, **bounds), to=element_type(target))
