"""What a node of `torch.compile`'s graph gives, and whether it must stay in PyTorch."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

_EXPORTED_NAMESPACES = ("aten", "prims", "torchvision")
# These give nothing, and leave PyTorch's state as it is.
_WITHOUT_RESULT = (operator.setitem, torch._C._log_api_usage_once)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example_of(node: Node) -> Any:
    """The node's result while it was traced, with symbols for its dynamic sizes."""
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[Any]:
    return [*filter(torch.is_tensor, pytree.tree_leaves(example_of(node)))]


def symbol_of(node: Node) -> Any:
    value = example_of(node)
    return (
        value.node.expr if isinstance(value, torch.SymInt) and value.node.expr.is_symbol else None
    )


def _operator_name(node: Node) -> str:
    """Such as `aten::add`, if it calls an operator of the dispatcher."""
    return str(getattr(node.target, "_qualified_op_name", "") or getattr(node.target, "_name", ""))


def label(node: Node) -> tuple[str, list[Any]]:
    """Its operator, and the types of its operands."""
    name = _operator_name(node) or getattr(node.target, "__name__", node.target)
    return str(name), [x.dtype for source in node.all_input_nodes for x in tensors_of(source)]


def reason_to_stay(graph: Any, node: Node) -> str | None:
    """What is known without an export."""
    target, leaves = node.target, pytree.tree_leaves(example_of(node))
    name = _operator_name(node)
    if "::" in name and not name.startswith(_EXPORTED_NAMESPACES):
        return "PyTorch's exporter does not know this operator"
    if node.op == "call_module" and any(m.training for m in graph.get_submodule(target).modules()):
        return "the module is in training mode"
    if "as_strided" in label(node)[0]:
        return "it depends on how a tensor lies in memory"
    sizes = [size for x in leaves for size in (x.shape if torch.is_tensor(x) else [x])]
    if torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(
        [size for size in sizes if isinstance(size, SYMBOLIC)]
    ):
        return "data decides a size or a number of its result"
    if example_of(node) is None and node.op != "get_attr" and target not in _WITHOUT_RESULT:
        return "it only changes PyTorch's state"
    return None


def _storages(node: Node) -> set[int]:
    dense = (x for x in tensors_of(node) if x.layout == torch.strided)
    return {x.untyped_storage()._cdata for x in dense}


def _may_write(node: Node) -> set[int]:
    """An operator in place returns its operand or nothing, and leaves it with a later version."""
    schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
    writes_any = example_of(node) is None or (schema is not None and schema.is_mutable)
    return {
        key
        for source in node.all_input_nodes
        for x in tensors_of(source)
        if x.is_inference() or x._version
        if writes_any or any(x is result for result in tensors_of(node))
        for key in _storages(source)
    }


def aliasing(graph: Any, staying: Collection[Node]) -> list[Node]:
    """The views and writes that must stay too, since an engine's inputs and outputs are copies."""
    runs: dict[Node, object] = {}
    first: dict[object, Node] = {}
    writers: dict[object, list[Node]] = {}
    run, views = object(), []
    for node in graph.graph.nodes:
        is_outside = node.op in ("placeholder", "output") or node in staying
        run = object() if is_outside else run
        runs[node] = object() if is_outside else run
        written = _may_write(node) if node.op != "output" else set()
        for key in written:
            writers.setdefault(key, []).append(node)
        if not is_outside:
            views.append((node, written | (_storages(node) & first.keys())))
        first |= {key: node for key in _storages(node) - first.keys()}
    split = {k for k, all_ in writers.items() if any(runs[n] is not runs[first[k]] for n in all_)}
    # The code after a graph may write to what it returns.
    returned = [
        key for node in graph.graph.output_node().all_input_nodes for key in _storages(node)
    ]
    split |= {key for key in returned if first[key].op == "placeholder" or returned.count(key) > 1}
    return [node for node, keys in views if keys & split]
