"""What ONNX Runtime's graph transformers and rewrite rules do. A release's own log decides which of them exist."""

from typing import NamedTuple


class RewriteRule(NamedTuple):
    purpose: str
    trigger_ops: tuple[str, ...]
    """The rule cannot apply to a model that has none of these ops."""


REQUIRED_PASSES = {
    "EnsureUniqueDQForNodeUnit": "Gives each consumer of a DequantizeLinear its own copy of it.",
    "RemoveDuplicateCastTransformer": "Removes a Cast that undoes the Cast before it.",
    "CastFloat16Transformer": "Casts to f32 around each f16 op that the provider has no kernel for.",
    "MemcpyTransformer": "Copies tensors between the host and a device where the provider changes.",
}
"""These ignore `disabled_optimizers`."""

RULES_BY_TRANSFORMER = {
    "Level1_RuleBasedTransformer": {
        "EliminateIdentity": RewriteRule("Removes Identity nodes.", ("Identity",)),
        "EliminateSlice": RewriteRule("Removes a Slice that selects the whole tensor.", ("Slice",)),
        "UnsqueezeElimination": RewriteRule("Folds an Unsqueeze of a constant.", ("Unsqueeze",)),
        "EliminateDropout": RewriteRule("Removes Dropout nodes, which do nothing in inference.", ("Dropout",)),
        "ExpandElimination": RewriteRule("Removes an Expand that keeps the shape.", ("Expand",)),
        "CastElimination": RewriteRule("Removes a Cast to the dtype that its input has.", ("Cast", "CastLike")),
        "CastChainElimination": RewriteRule("Shortens a chain of Casts, if a session option enables it.", ()),
        "PreShapeNodeElimination": RewriteRule("Removes a Cast that only Shape nodes read.", ("Cast",)),
        "NoopElimination": RewriteRule(
            "Removes an Add or Sub of 0, and a Mul or Div by 1.", ("Add", "Sub", "Mul", "Div")
        ),
        "DivMulFusion": RewriteRule("Rewrites (1 / a) * b as b / a.", ("Div",)),
        "FuseReluClip": RewriteRule("Merges a Relu into the lower bound of the Clip after it.", ("Clip",)),
        "GemmSumFusion": RewriteRule("Makes the other operand of a Sum the bias of a Gemm.", ("Sum",)),
        "GemmTransposeFusion": RewriteRule("Moves a Transpose into a Gemm's transA or transB.", ("Transpose",)),
        "NotWhereFusion": RewriteRule("Swaps the branches of a Where instead of negating its condition.", ("Not",)),
        "ConvAddFusion": RewriteRule("Folds the Add of a constant into a Conv's bias.", ("Conv",)),
        "ConvMulFusion": RewriteRule("Folds the Mul by a constant into a Conv's weights.", ("Conv",)),
        "ConvBNFusion": RewriteRule("Folds a BatchNormalization into a Conv's weights.", ("BatchNormalization",)),
        "Pad_Fusion": RewriteRule("Merges a Pad of zeros into the pads of a Conv or a pool.", ("Pad",)),
        "MatMul_BatchNormalization_Fusion": RewriteRule(
            "Folds a BatchNormalization into a MatMul's weights, as a Gemm.", ("BatchNormalization",)
        ),
        "LabelEncoderFusion": RewriteRule("Merges two consecutive LabelEncoders.", ("ai.onnx.ml.LabelEncoder",)),
    },
    "Level2_RuleBasedTransformer": {
        "ClipQuantRewrite": RewriteRule("Removes a Clip that the QuantizeLinear after it implies.", ("Clip",)),
        "ReluQuantRewrite": RewriteRule("Removes a Relu that the QuantizeLinear after it implies.", ("Relu",)),
    },
}
"""The log omits the rules, but `disabled_optimizers` accepts their names."""

_TRANSFORMER_PURPOSES = {
    "Level1_RuleBasedTransformer": "Applies the basic rewrite rules that are not listed by name.",
    "DoubleQDQPairsRemover": "Merges two consecutive quantize and dequantize pairs into one.",
    "ConstantSharing": "Makes nodes share one copy of equal small constants.",
    "CommonSubexpressionElimination": "Computes identical nodes once.",
    "ConstantFolding": "Replaces nodes whose inputs are constant by their values.",
    "MatMulAddFusion": "Fuses a MatMul and the Add of its bias into a Gemm, with Reshapes if the rank is above 2.",
    "ReshapeFusion": "Replaces the subgraph that computes a Reshape's shape by a constant, and merges Reshapes.",
    "FreeDimensionOverrideTransformer": "Fixes the dynamic dims for which the session options give a size.",
    "SliceConcatToSpaceToDepthFusion": "Replaces four strided Slices and their Concat by a SpaceToDepth.",
    "GeluFusionL1": "Fuses the Erf form of GELU into ONNX's Gelu.",
    "LayerNormFusionL1": "Fuses a spelled-out layer normalization into ONNX's LayerNormalization.",
    "QDQPropagationTransformer": "Copies quantize and dequantize pairs across ops that only move data.",
    "WeightBiasQuantization": "Quantizes the float weights and bias of an op whose input and output are quantized.",
    "WhereDummyDq": "Dequantizes a Where's scalar operand, so that the Where can run on integers.",
    "TransposeOptimizer": "Moves Transposes through the graph, and removes those that cancel.",
    "Level2_RuleBasedTransformer": "Applies the extended rewrite rules that are not listed by name.",
    "TransposeOptimizer_CPUExecutionProvider": "Moves Transposes again, through the CPU provider's own ops too.",
    "QDQS8ToU8Transformer": "Stores i8 activations as u8, offset by 128, for which the CPU has faster kernels.",
    "QDQSelectorActionTransformer": "Replaces a dequantize, op and quantize group by one integer op.",
    "GemmActivationFusion": "Fuses an activation into the Gemm before it.",
    "MatMulIntegerToFloatFusion": "Fuses a MatMulInteger with the Cast, scale and bias after it.",
    "DynamicQuantizeMatMulFusion": "Fuses a DynamicQuantizeLinear into the integer MatMul that reads it.",
    "ConvActivationFusion": "Fuses an activation into the Conv before it.",
    "GeluFusionL2": "Fuses the Erf form of GELU into one node, in opsets that have no Gelu.",
    "LayerNormFusionL2": "Fuses the layer normalizations that LayerNormFusionL1 left.",
    "SimplifiedLayerNormFusion": "Fuses a spelled-out RMS normalization into one node.",
    "AttentionFusion": "Fuses a multi-head attention subgraph into one Attention node.",
    "EmbedLayerNormFusion": "Fuses BERT's embedding lookups, their sum and its normalization.",
    "GatherSliceToSplitFusion": "Replaces Gathers and Slices that partition a tensor by one Split.",
    "GatherToSliceFusion": "Replaces a Gather of a Range by a Slice.",
    "MatmulTransposeFusion": "Moves a Transpose of a MatMul's operand into a FusedMatMul.",
    "BiasGeluFusion": "Fuses the Add of a bias with the GELU after it.",
    "GroupQueryAttentionFusion": "Fuses projections and rotary embeddings into a GroupQueryAttention.",
    "SkipLayerNormFusion": "Fuses a residual Add with the layer normalization after it.",
    "BiasSkipLayerNormFusion": "Fuses the Add of a bias into the SkipLayerNormalization after it.",
    "FastGeluFusion": "Fuses the Tanh approximation of GELU into one node.",
    "QuickGeluFusion": "Fuses x * Sigmoid(alpha * x), which is SiLU if alpha is 1, into one node.",
    "SwiGluFusion": "Fuses a SiLU gate and its product into one node.",
    "BiasSoftmaxFusion": "Fuses the Add of a bias with the Softmax after it.",
    "BiasDropoutFusion": "Fuses a Dropout with the Adds around it.",
    "MatMulScaleFusion": "Moves a Mul or Div by a scalar into a FusedMatMul.",
    "MatMulActivationFusion": "Fuses an activation into the FusedMatMul before it.",
    "MatMulNBitsFusion": "Fuses the Add of a bias into a MatMulNBits.",
    "GroupQueryAttentionPreNormFusion": "Fuses the query and key normalizations into a GroupQueryAttention.",
    "QDQFinalCleanupTransformer": "Removes the dequantize and quantize pairs that cancel.",
    "NchwcTransformer": "Converts f32 Convs and pools to a channel-blocked format, and adds the reorders they need.",
    "NhwcTransformer": "Converts quantized and f16 Convs and pools to channels last, and adds Transposes.",
    "ConvAddActivationFusion": "Fuses a residual Add and an activation into the Conv before them.",
    "FuseFp16InitializerToFp32NodeTransformer": "Converts f16 weights to f32 once, instead of in every run.",
}


def add_rules(transformer_names: list[str]) -> list[str]:
    """Return `transformer_names` with each rule-based transformer followed by its rules."""
    return [name for parent in transformer_names for name in (parent, *RULES_BY_TRANSFORMER.get(parent, ()))]


RULES = {name: rule for rules in RULES_BY_TRANSFORMER.values() for name, rule in rules.items()}
PURPOSES = {
    name: RULES[name].purpose if name in RULES else _TRANSFORMER_PURPOSES[name]
    for name in add_rules(list(_TRANSFORMER_PURPOSES))
}
"""Of the optional passes and rules, in the order in which they first run."""
