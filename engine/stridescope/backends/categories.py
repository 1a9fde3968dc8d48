"""The category of another engine's op, for a saved graph, whose source nodes are not available."""

import re

from stridescope.document import Category

_OP_PATTERNS: dict[Category, str] = {
    "constant": "^constant$",
    "movement": (
        "^(reformat|noop|shuffle|slice|split|pad|padding|concat|concatenation|copy|reshape|flatten|(un)?squeeze"
        "|identity|transpose|expand|tile|depthtospace|spacetodepth)$|^memcpy|^reorder"
    ),
    "shape": "shape|^(size|range)$",
    "convolution": "conv|correlation",
    "matrix": "gemm|matrixmultiply|matmul|fullyconnected|einsum|attention|^(lstm|gru|rnn)$",
    "pool": "pool|reduce|topk|^arg(max|min)$",
    "normalise": "softmax|norm|lrn",
    "lookup": "gather|scatter|resize|upsample|gridsample",
    "elementwise": (
        "pointwise|elementwise|activation|scale|unary|cast|select|quantize|elu$|sigmoid|swish|^(qlinear)?(add|mul)$"
        "|^(sub|div|pow|mod|sum|min|max|abs|neg|exp|log|sqrt|reciprocal|erf|tanh|sin|cos|floor|ceil|round|clip|where"
        "|equal|(less|greater)(orequal)?|not|and|or|xor|isnan|softplus|mish)$"
    ),
    "control": "^(trainstation|wait|signal|c?jmp|if|scan)$|loop|condition",
}


def classify_op(op: str) -> Category:
    """Return the category that the name of an ONNX Runtime op or of a TensorRT layer type suggests."""
    return next((category for category, pattern in _OP_PATTERNS.items() if re.search(pattern, op.lower())), "unknown")
