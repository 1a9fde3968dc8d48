"""Einsum, lowered to permutes and matmuls."""

from collections.abc import Iterable

from stridescope.errors import ModelError
from stridescope.importers.onnx.ops.registry import OnnxOp, register_converter
from stridescope.ir import dims
from stridescope.ir.types import require
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import broadcast_to, permute_axes, reduce_axes, slice_axis
from stridescope.ops.products import MatMul

type EinsumTerm = tuple[Value, str]
"""A tensor, and one label for each axis."""
_ELLIPSIS_LABELS = "01234567"


def _permute_term(emit: Emitter, term: EinsumTerm, labels: Iterable[str]) -> Value:
    return permute_axes(emit, term[0], [term[1].index(label) for label in labels])


def _simplify_term(emit: Emitter, term: EinsumTerm, needed_labels: str) -> EinsumTerm:
    """Take the diagonal for each repeated label, and sum the axes whose label is not in `needed_labels`."""
    x, labels = term
    while repeated_label := next((label for label in labels if labels.count(label) > 1), None):
        diagonal_axes = labels.index(repeated_label), labels.rindex(repeated_label)
        other_axes = [axis for axis in range(x.rank) if axis not in diagonal_axes]
        x, size = permute_axes(emit, x, [*other_axes, *diagonal_axes]), x.shape[diagonal_axes[0]]
        x = slice_axis(emit, emit.reshape(x, (*x.shape[:-2], size * size)), -1, 0, size, dims.estimate_size(size + 1))
        require(int(isinstance(size, int)), "the diagonal of {} needs a static size", size)
        labels = "".join(labels[axis] for axis in other_axes) + repeated_label
    summed_axes = [axis for axis, label in enumerate(labels) if label not in needed_labels]
    remaining_labels = "".join(label for label in labels if label in needed_labels)
    return reduce_axes(emit, x, "sum", *summed_axes, keep_dims=False), remaining_labels


def _contract_terms(emit: Emitter, left: EinsumTerm, right: EinsumTerm, needed_labels: str) -> EinsumTerm:
    left = _simplify_term(emit, left, needed_labels + right[1])
    right = _simplify_term(emit, right, needed_labels + left[1])
    label_sizes = [dict(zip(labels, x.shape, strict=True)) for x, labels in (left, right)]
    (_, left_labels), (_, right_labels) = left, right
    batch = [label for label in left_labels if label in right_labels and label in needed_labels]
    summed = [label for label in left_labels if label in right_labels and label not in needed_labels]
    rows = [label for label in left_labels if label not in right_labels]
    columns = [label for label in right_labels if label not in left_labels]
    summed_sizes = {label: dims.broadcast_dims(label_sizes[0][label], label_sizes[1][label]) for label in summed}

    def reshape_to_matrices(operand_index: int, row_labels: list[str], column_labels: list[str]) -> Value:
        sizes = label_sizes[operand_index] | summed_sizes
        x = _permute_term(emit, (left, right)[operand_index], batch + row_labels + column_labels)
        x = broadcast_to(emit, x, [sizes[label] for label in batch + row_labels + column_labels])
        matrix_shape = (dims.product(sizes[label] for label in group) for group in (row_labels, column_labels))
        return emit.reshape(x, [*x.shape[: len(batch)], *matrix_shape])

    result = emit(MatMul(), reshape_to_matrices(0, rows, summed), reshape_to_matrices(1, summed, columns))
    shape = (
        *result.shape[:-2],
        *(label_sizes[0][label] for label in rows),
        *(label_sizes[1][label] for label in columns),
    )
    return emit.reshape(result, shape), "".join(batch + rows + columns)


@register_converter("Einsum", category="matrix")
def _convert_einsum(emit: Emitter, op: OnnxOp, *operands: Value) -> Value:
    input_spec, arrow, output_labels = op["equation"].replace(" ", "").partition("->")
    if (term_count := input_spec.count(",") + 1) != len(operands):
        raise ModelError(f"its equation {op['equation'][:80]!r} has {term_count} terms for {len(operands)} inputs")
    terms = []
    for x, subscripts in zip(operands, input_spec.split(","), strict=True):
        labels = subscripts.replace("...", _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - (x.rank - len(subscripts) + 3) :])
        if len(labels) != x.rank or not all(label.isalnum() for label in labels):
            raise ModelError(f"{subscripts!r} does not name the axes of {x.type}")
        terms.append((emit.promote_to_f32(x) if x.dtype == "f16" and len(operands) > 2 else x, labels))
    all_labels = "".join(labels for _, labels in terms)
    ellipsis_labels = "".join(digit for digit in _ELLIPSIS_LABELS if digit in all_labels)
    unique_labels = "".join(sorted(label for label in all_labels if label.isalpha() and all_labels.count(label) == 1))
    output_labels = output_labels.replace("...", ellipsis_labels) if arrow else ellipsis_labels + unique_labels
    term, *remaining_terms = terms
    while remaining_terms:
        term = _contract_terms(
            emit, term, remaining_terms.pop(0), output_labels + "".join(labels for _, labels in remaining_terms)
        )
    return emit.cast(_permute_term(emit, _simplify_term(emit, term, output_labels), output_labels), operands[0].dtype)
