"""An ONNX graph builder whose tensors support arithmetic operators, so that converters read like NumPy code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

ML_DOMAIN = "ai.onnx.ml"
OPSET_VERSIONS = {"": 21, ML_DOMAIN: 5}
END = np.iinfo(np.int64).max  # a slice bound beyond any axis

type Operand = Tensor | ArrayLike


class GraphBuilder:
    """Accumulates the inputs, constants and nodes of one graph."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._initializers: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._counter = count()

    def _create_tensor(self, dtype: DTypeLike) -> Tensor:
        return Tensor(self, f"voting_mlflow/{next(self._counter)}", np.dtype(dtype))

    def add_input(self, name: str, dtype: DTypeLike) -> Tensor:
        """Declare an input of shape (row_count, 1). The dtype `object` means string."""
        tensor = Tensor(self, name, np.dtype(dtype))
        self._inputs.append(tensor.to_value_info(["row_count", 1]))
        return tensor

    def add_constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Store `values` in the graph."""
        array = np.asarray(values, dtype=dtype)
        tensor = self._create_tensor(array.dtype)
        self._initializers.append(numpy_helper.from_array(array, tensor.name))
        return tensor

    def add_node(
        self, operator: str, inputs: Sequence[Tensor], dtypes: Sequence[DTypeLike], **attributes: Any
    ) -> list[Tensor]:
        """Return one output tensor per element of `dtypes`. An array attribute is stored as a tensor."""
        outputs = [self._create_tensor(dtype) for dtype in dtypes]
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }
        input_names = [tensor.name for tensor in inputs]
        self._nodes.append(helper.make_node(operator, input_names, [tensor.name for tensor in outputs], **attributes))
        return outputs

    @contextmanager
    def _collect_subgraph_nodes(self) -> Iterator[list[onnx.NodeProto]]:
        outer_nodes = self._nodes
        self._nodes = []
        yield self._nodes
        self._nodes = outer_nodes

    def accumulate(self, update: Callable[..., Tensor], initial_value: int, *matrices: Tensor) -> Tensor:
        """Return the int64 state after each column of `matrices`, which all have the shape of the result.

        `update(state, *columns)` returns the next state. Its arguments have one element per row.
        """
        initial_state = matrices[0].take(0).fill_like(initial_value, np.int64)
        arguments = [self._create_tensor(tensor.dtype) for tensor in (initial_state, *matrices)]
        with self._collect_subgraph_nodes() as nodes:
            state = update(*arguments)
            results = [state, state.apply("Identity")]
        body = helper.make_graph(
            nodes,
            "step",
            [tensor.to_value_info() for tensor in arguments],
            [tensor.to_value_info() for tensor in results],
        )
        return self.add_node(
            "Scan",
            [initial_state, *matrices],
            [np.int64, np.int64],
            body=body,
            num_scan_inputs=len(matrices),
            scan_input_axes=[1] * len(matrices),
            scan_output_axes=[1],
        )[1]

    def compute_if(self, condition: Tensor, compute: Callable[[], Tensor], default: np.ndarray) -> Tensor:
        """Return `compute()` if the scalar `condition` is true. Otherwise return `default`, and skip those nodes."""
        branches = {}
        for name, compute_result in (("then_branch", compute), ("else_branch", lambda: self.add_constant(default))):
            with self._collect_subgraph_nodes() as nodes:
                result = compute_result().apply("Identity")
            branches[name] = helper.make_graph(nodes, name, [], [result.to_value_info()])
        return self.add_node("If", [condition], [default.dtype], **branches)[0]

    def build_model(self, outputs: Mapping[str, tuple[Tensor, list[int | str]]]) -> onnx.ModelProto:
        """Return the model with `outputs`, each a tensor and its shape, without the nodes that they do not need."""
        nodes = self._nodes + [
            helper.make_node("Identity", [tensor.name], [name]) for name, (tensor, _) in outputs.items()
        ]
        required_names = set(outputs)
        required_nodes = []
        for node in reversed(nodes):
            if required_names.intersection(node.output):
                required_nodes.append(node)
                required_names.update(_iterate_input_names(node))
        graph = helper.make_graph(
            required_nodes[::-1],
            "ensemble",
            self._inputs,
            [Tensor(self, name, tensor.dtype).to_value_info(shape) for name, (tensor, shape) in outputs.items()],
            [initializer for initializer in self._initializers if initializer.name in required_names],
        )
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSET_VERSIONS.items()]
        return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="voting_mlflow")


def _iterate_input_names(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the tensors that `node` or its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        for subgraph_node in attribute.g.node:
            yield from _iterate_input_names(subgraph_node)


def _define_operator(operator: str, dtype: DTypeLike | None = None) -> Callable[[Tensor, Operand], Tensor]:
    return lambda left, right: left.apply(operator, right, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbolic value. An operand that is not a tensor becomes a constant of this tensor's dtype."""

    graph: GraphBuilder
    name: str
    dtype: np.dtype

    __add__ = _define_operator("Add")
    __sub__ = _define_operator("Sub")
    __mul__ = _define_operator("Mul")
    __truediv__ = _define_operator("Div")  # truncates integers
    __mod__ = _define_operator("Mod")  # of integers
    __matmul__ = _define_operator("MatMul")
    __xor__ = _define_operator("BitwiseXor")
    __and__ = _define_operator("And")
    __or__ = _define_operator("Or")
    __lt__ = _define_operator("Less", bool)
    __le__ = _define_operator("LessOrEqual", bool)
    __gt__ = _define_operator("Greater", bool)
    __ge__ = _define_operator("GreaterOrEqual", bool)
    equals = _define_operator("Equal", bool)
    maximum = _define_operator("Max")
    minimum = _define_operator("Min")

    def __invert__(self) -> Tensor:
        return self.apply("Not")

    def to_value_info(self, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
        """Return the declaration of this tensor as an input or output."""
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)

    def _to_tensor(self, operand: Operand, dtype: DTypeLike) -> Tensor:
        return operand if isinstance(operand, Tensor) else self.graph.add_constant(operand, dtype)

    def apply(self, operator: str, *operands: Operand, dtype: DTypeLike | None = None, **attributes: Any) -> Tensor:
        """Return the output of `operator` on this tensor and `operands`. `dtype` defaults to this tensor's."""
        inputs = [self, *(self._to_tensor(operand, self.dtype) for operand in operands)]
        return self.graph.add_node(operator, inputs, [self.dtype if dtype is None else dtype], **attributes)[0]

    def apply_indexed(self, operator: str, *indices: Operand, **attributes: Any) -> Tensor:
        """Like `apply`, for an operator whose other inputs are int64 indices, axes or shapes."""
        return self.apply(operator, *(self._to_tensor(index, np.int64) for index in indices), **attributes)

    def cast(self, dtype: DTypeLike) -> Tensor:
        return self.apply("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def take(self, indices: Operand, axis: int = 1) -> Tensor:
        return self.apply_indexed("Gather", indices, axis=axis)

    def slice_columns(self, start: int, stop: int = END) -> Tensor:
        return self.apply_indexed("Slice", [start], [stop], [1])

    def reshape(self, *shape: int) -> Tensor:
        """A 0 in `shape` keeps the length of that axis."""
        return self.apply_indexed("Reshape", shape)

    def unsqueeze(self, axis: int) -> Tensor:
        return self.apply_indexed("Unsqueeze", [axis])

    def get_shape(self) -> Tensor:
        return self.apply("Shape", dtype=np.int64)

    def fill_like(self, value: float, dtype: DTypeLike | None = None) -> Tensor:
        """Return a tensor of this shape in which every element is `value`."""
        constant = self.graph.add_constant(value, self.dtype if dtype is None else dtype)
        return constant.apply("Expand", self.get_shape())

    def sum(self, axis: int = 1, *, keepdims: bool = False) -> Tensor:
        return self.apply_indexed("ReduceSum", [axis], keepdims=int(keepdims))

    def max(self, axis: int = 1, *, keepdims: bool = False) -> Tensor:
        return self.apply_indexed("ReduceMax", [axis], keepdims=int(keepdims))

    def argmax(self) -> Tensor:
        """Return the index of each row's first maximum."""
        return self.apply("ArgMax", dtype=np.int64, axis=1, keepdims=0)

    def count_cumulatively(self, *, reverse: bool = False) -> Tensor:
        """Return the number of true elements in each row up to and including each column."""
        return self.cast(np.int64).apply_indexed("CumSum", 1, reverse=int(reverse))

    def clip(self, lower: Operand, upper: Operand) -> Tensor:
        return self.maximum(lower).minimum(upper)

    def sqrt(self) -> Tensor:
        return self.apply("Sqrt")

    def floor(self) -> Tensor:
        return self.apply("Floor")

    def is_nan(self) -> Tensor:
        return self.apply("IsNaN", dtype=bool)

    def is_finite(self) -> Tensor:
        return self.apply("Abs") < np.inf

    def where(self, condition: Tensor, other: Operand) -> Tensor:
        """Return this tensor where `condition` is true and `other` elsewhere, as pandas does."""
        return condition.apply("Where", self, self._to_tensor(other, self.dtype), dtype=self.dtype)

    def matches(self, pattern: str) -> Tensor:
        """Return whether each string matches the RE2 `pattern` in full."""
        return self.apply("RegexFullMatch", dtype=bool, pattern=pattern)

    def index_into(self, table: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Return `table[self]`."""
        return self.graph.add_constant(table, dtype).take(self, axis=0)

    def map_keys(self, mapping: Mapping[Any, int], default: int = -1) -> Tensor:
        """Return the int64 value in `mapping` of each string or int64 key, or `default`."""
        if not mapping:
            return self.fill_like(default, np.int64)
        keys = {"keys_strings" if self.dtype == object else "keys_int64s": list(mapping)}
        attributes: dict[str, Any] = {"values_int64s": list(mapping.values()), "default_int64": default, **keys}
        return self.apply("LabelEncoder", dtype=np.int64, domain=ML_DOMAIN, **attributes)


def concatenate(tensors: Sequence[Tensor], axis: int = 1) -> Tensor:
    """Join `tensors`, of which there is at least one, along `axis`."""
    return tensors[0].apply("Concat", *tensors[1:], axis=axis) if len(tensors) > 1 else tensors[0]


def add_in_order(tensors: Sequence[Tensor]) -> Tensor:
    """Return the sum from left to right, which rounds as the runtime's loops do."""
    return sum(tensors[1:], tensors[0])


def search_sorted(edges: np.ndarray, values: Tensor) -> Tensor:
    """Return the index of the last of `edges` that is at most each value, by an unrolled binary search."""
    edge_tensor = values.graph.add_constant(edges, np.int64)
    indices = values.fill_like(0)
    span = len(edges)
    while span > 1:
        candidates = indices + span // 2
        indices = candidates.where(edge_tensor.take(candidates, axis=0) <= values, indices)
        span -= span // 2
    return indices
