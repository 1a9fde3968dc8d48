"""The attributes that OpenVINO defines for each supported op.

OpenVINO reads only these from a layer's `<data>` element. Model Optimizer also wrote others, such as `output_padding`
on a Convolution, which have no effect.
"""

_WINDOW = "auto_pad pads_begin pads_end strides"
_RECURRENT = "activations activations_alpha activations_beta clip hidden_size"

_ATTRIBUTES_BY_OPS = {
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceiling ConvertLike Cos Cosh Erf Exp Floor Identity": "",
    "IsFinite IsNaN Log LogicalNot Negative Sign Sin Sinh Sqrt Tan Tanh": "",
    "HSigmoid HSwish HardSigmoid Mish PRelu Relu Selu Sigmoid SoftPlus SoftSign Swish": "",
    "BatchToSpace Roll ScatterUpdate Slice SliceScatter SpaceToBatch Tile Transpose Unsqueeze VariadicSplit": "",
    "AdaptiveAvgPool DFT EmbeddingBagOffsetsSum EmbeddingBagPackedSum IDFT IRDFT If Loop RDFT TensorIterator": "",
    "I420toBGR I420toRGB NV12toBGR NV12toRGB": "",
    "Add FloorMod Maximum Minimum Mod Multiply Power Select SquaredDifference Subtract": "auto_broadcast",
    "Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr LogicalXor NotEqual": "auto_broadcast",
    "BitwiseAnd BitwiseLeftShift BitwiseOr BitwiseRightShift BitwiseXor": "auto_broadcast",
    "ReduceL1 ReduceL2 ReduceLogicalAnd ReduceLogicalOr": "keep_dims",
    "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum": "keep_dims",
    "AdaptiveMaxPool": "index_element_type",
    "AvgPool": f"{_WINDOW} dilations exclude-pad kernel rounding_type",
    "BatchNormInference": "epsilon",
    "Broadcast Reverse Round": "mode",
    "Bucketize": "output_type with_right_bound",
    "Clamp": "max min",
    "Col2Im": "dilations pads_begin pads_end strides",
    "Concat GatherElements LogSoftmax Softmax": "axis",
    "Convert FakeConvert": "destination_type",
    "Convolution GroupConvolution": f"{_WINDOW} dilations",
    "ConvolutionBackpropData GroupConvolutionBackpropData": f"{_WINDOW} dilations output_padding",
    "CumSum": "exclusive reverse",
    "DeformableConvolution": f"{_WINDOW} bilinear_interpolation_pad deformable_group dilations group",
    "DepthToSpace SpaceToDepth": "block_size mode",
    "DetectionOutput": (
        "background_label_id clip_after_nms clip_before_nms code_type confidence_threshold decrease_label_id"
        " input_height input_width keep_top_k nms_threshold normalized num_classes objectness_score share_location"
        " top_k variance_encoded_in_target"
    ),
    "Divide": "auto_broadcast m_pythondiv",
    "Einsum": "equation",
    "Elu": "alpha",
    "EmbeddingBagOffsets EmbeddingBagPacked ScatterNDUpdate": "reduction",
    "ExtractImagePatches": "auto_pad rates sizes strides",
    "Eye NonZero Range ShapeOf": "output_type",
    "FakeQuantize": "auto_broadcast levels",
    "GRN": "bias",
    "GRUCell": f"{_RECURRENT} linear_before_reset",
    "GRUSequence": f"{_RECURRENT} direction linear_before_reset",
    "Gather GatherND": "batch_dims",
    "Gelu": "approximation_mode",
    "GridSample": "align_corners mode padding_mode",
    "GroupNormalization": "epsilon num_groups",
    "ISTFT": "center normalized",
    "Interpolate": (
        "align_corners antialias axes coordinate_transformation_mode cube_coeff mode nearest_mode pads_begin pads_end"
        " shape_calculation_mode"
    ),
    "Inverse": "adjoint",
    "IsInf": "detect_negative detect_positive",
    "LRN": "alpha beta bias size",
    "LSTMCell": f"{_RECURRENT} input_forget weights_format",
    "LSTMSequence RNNSequence": f"{_RECURRENT} direction",
    "MVN": "across_channels eps eps_mode normalize_variance reduction_axes",
    "MatMul": "transpose_a transpose_b",
    "MaxPool": f"{_WINDOW} axis dilations index_element_type kernel rounding_type",
    "NonMaxSuppression": "box_encoding output_type sort_result_descending",
    "NormalizeL2": "eps eps_mode",
    "OneHot": "axis negative_indices_mode",
    "Pad": "pad_mode",
    "PriorBox": (
        "aspect_ratio clip density fixed_ratio fixed_size flip max_size min_max_aspect_ratios_order min_size offset"
        " scale_all_sizes step variance"
    ),
    "PriorBoxClustered": "clip height offset step step_h step_w variance width",
    "RNNCell": _RECURRENT,
    "ROIAlign": "aligned_mode mode pooled_h pooled_w sampling_ratio spatial_scale",
    "RandomUniform": "alignment global_seed op_seed output_type",
    "RegionYolo": "anchors axis classes coords do_softmax end_axis mask num",
    "ReorgYolo": "stride",
    "Reshape": "special_zero",
    "ReverseSequence": "batch_axis seq_axis",
    "STFT": "transpose_frames",
    "ScaledDotProductAttention": "causal",
    "ScatterElementsUpdate": "reduction use_init_val",
    "SearchSorted": "output_type right_mode",
    "ShuffleChannels": "axis group",
    "Split": "num_splits",
    "Squeeze": "allow_axis_skip",
    "StridedSlice": "begin_mask ellipsis_mask end_mask new_axis_mask shrink_axis_mask",
    "TopK": "axis index_element_type mode sort stable",
    "Unique": "count_element_type index_element_type sorted",
}
ATTRIBUTES = {op: frozenset(names.split()) for ops, names in _ATTRIBUTES_BY_OPS.items() for op in ops.split()}
"""By op type, the attributes of all its versions."""

_ADDED_IN_OPSET = {
    "AvgPool": {"dilations": 16},
    "DeformableConvolution": {"bilinear_interpolation_pad": 8},
    "Gather": {"batch_dims": 7},
    "Gelu": {"approximation_mode": 7},
    "Interpolate": {
        "coordinate_transformation_mode": 4,
        "cube_coeff": 4,
        "nearest_mode": 4,
        "shape_calculation_mode": 4,
    },
    "MVN": {"eps_mode": 6},
    "MaxPool": {"axis": 8, "dilations": 8, "index_element_type": 8},
    "NonMaxSuppression": {"output_type": 3},
    "OneHot": {"negative_indices_mode": 16},
    "PriorBox": {"min_max_aspect_ratios_order": 8},
    "ROIAlign": {"aligned_mode": 9},
    "Range": {"output_type": 4},
    "ScatterElementsUpdate": {"reduction": 12, "use_init_val": 12},
    "ScatterNDUpdate": {"reduction": 15},
    "ShapeOf": {"output_type": 3},
    "Squeeze": {"allow_axis_skip": 15},
    "TopK": {"stable": 11},
}
_REMOVED_IN_OPSET = {
    "DetectionOutput": {"num_classes": 8},
    "Interpolate": {"align_corners": 4, "axes": 4},
    "LSTMCell": {"input_forget": 4, "weights_format": 4},
    "MVN": {"across_channels": 6, "reduction_axes": 6},
}


def is_attribute_defined(op_type: str, opset: int, name: str) -> bool:
    """Return whether the version of `op_type` in `opset` has the attribute. An unlisted op may have any attribute."""
    if op_type not in ATTRIBUTES:
        return True
    first_opset = _ADDED_IN_OPSET.get(op_type, {}).get(name, 0)
    end_opset = _REMOVED_IN_OPSET.get(op_type, {}).get(name, opset + 1)
    return name in ATTRIBUTES[op_type] and first_opset <= opset < end_opset
