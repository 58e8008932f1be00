"""Python functions as converters, written in ONNX's operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trtforge import _native, _tensors
from trtforge.errors import Decline

Function = TypeVar("Function", bound=Callable[..., Any])

# In these, a Python int takes the type of the other operands. Elsewhere it is an int64.
_OF_ONE_TYPE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean", "Clip", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
_LAST_OPSET = 2**32 - 1


def _operator(name: str, *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(value: Value, other: Any) -> Value:
        operands = (other, value) if reflected else (value, other)
        return value._node.apply(name, *operands)[0]

    return apply


class Value:
    """A tensor in the model that is being converted. It has the arithmetic operators."""

    # NumPy then leaves `array * value` to this class.
    __array_ufunc__ = None

    def __init__(self, node: Node, number: int) -> None:
        self._node, self._number = node, number
        name, shape = node._scope.describe(number)
        self.dtype = _tensors.numpy_type(name)
        self.shape = tuple(shape)
        """With `None` for a dynamic dimension."""

    @property
    def constant(self) -> NDArray[Any] | None:
        """Its elements, if they are known while converting."""
        elements = self._node._scope.elements(self._number)
        return None if elements is None else _tensors.unpack(elements)

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __pow__ = _operator("Pow")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")

    def __neg__(self) -> Value:
        return self._node.apply("Neg", self)[0]

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth while converting; use op.Where, or its `constant`")

    def __repr__(self) -> str:
        return f"Value({self.dtype}{list(self.shape)})"


class Node:
    """The node that a converter is given. `op.Relu(x)` applies that ONNX operator, of opset 23."""

    def __init__(self, scope: _native.Scope) -> None:
        self._scope = scope
        self.name, self.operator, self.opset, self.output_count = scope.node()

    def apply(
        self, operator: str, /, *inputs: Any, outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        """Applies any operator that converts, and returns this many of its outputs.

        An input is a `Value`, an array, a number, a list of numbers, or `None` to leave it out.
        """
        typed = [x.dtype for x in inputs if isinstance(x, Value) and x.dtype != np.bool_]
        floats = [dtype for dtype in typed if "float" in dtype.name]

        def number_of(operand: Any) -> int | None:
            if operand is not None and not hasattr(operand, "dtype"):
                operand = np.asarray(operand)
                if operand.dtype.kind == "f" and operand.size:
                    operand = operand.astype(floats[0] if floats else np.float32)
                elif operand.dtype.kind != "b":
                    operand = operand.astype(
                        typed[0] if typed and operator in _OF_ONE_TYPE else np.int64
                    )
            return self._number(operand)

        given = [
            (name, _tensors.pack(value) if isinstance(value, np.ndarray) else value)
            for name, value in attributes.items()
            if value is not None
        ]
        results = self._scope.apply(operator, [*map(number_of, inputs)], given, outputs)
        return [Value(self, number) for number in results]

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)

        def apply(*inputs: Any, outputs: int | None = None, **attributes: Any) -> Any:
            results = self.apply(operator, *inputs, outputs=outputs or 1, **attributes)
            return results if outputs else results[0]

        return apply

    def _number(self, value: Any) -> int | None:
        if not isinstance(value, Value):
            return None if value is None else self._scope.constant(_tensors.pack(value))
        if value._node is not self:
            raise ValueError("a Value is of use only in the converter's call that it comes from")
        return value._number


def _convert(function: Callable[..., Any], scope: _native.Scope) -> list[int | None]:
    node, signature = Node(scope), inspect.signature(function)
    inputs = [None if number is None else Value(node, number) for number in scope.inputs()]
    parameters = signature.parameters.values()
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    attributes = {
        name: _tensors.unpack(value) if isinstance(value, tuple) else value
        for name, value in scope.attributes(None if takes_all else [*signature.parameters])
    }
    try:
        signature.bind(node, *inputs, **attributes)
    except TypeError as error:
        raise Decline(f"the node does not fit the function's parameters: {error}") from None
    results = function(node, *inputs, **attributes)
    return [*map(node._number, results if isinstance(results, tuple | list) else [results])]


# The registry cannot drop a converter, so a notebook's cell that runs again replaces it here.
_functions: dict[tuple[Any, ...], Callable[..., Any]] = {}


def _dispatch(key: tuple[Any, ...], scope: _native.Scope) -> list[int | None]:
    return _convert(_functions[key], scope)


def converter(
    *operators: str, priority: int = 1, opsets: tuple[int, int | None] = (1, None)
) -> Callable[[Function], Function]:
    """Registers a function as the converter of these operators, or families of them.

        @trtforge.converter("com.example::Snake")
        def snake(op, x, *, frequency=1.0):
            return x + op.Sin(x * frequency) ** 2 / frequency

    The function gets the `Node`, its inputs in order and its attributes by name. It returns the
    outputs, or raises `Decline`. A node with an attribute that it does not take is declined too.
    The highest priority is tried first, and the built-in converters have 1.
    """

    def register(function: Function) -> Function:
        name = f"{function.__module__}.{function.__qualname__}"
        key, (first, last) = (name, operators, priority, opsets), opsets
        if key not in _functions:
            versions = (first, _LAST_OPSET if last is None else last)
            _native.register(name, [*operators], versions, priority, partial(_dispatch, key))
        _functions[key] = function
        return function

    return register
