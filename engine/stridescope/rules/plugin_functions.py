"""The function of OpenVINO's GPU plugin that each rule models, at commit f333247 of openvinotoolkit/openvino."""

_BUFFER_FUSING = "graph/graph_optimizer/prepare_buffer_fusing.cpp"
_REORDER_REMOVAL = "graph/graph_optimizer/remove_redundant_reorders.cpp"
_RESHAPE = "graph/include/reshape_inst.h"
_INSTANCE = "graph/primitive_inst.cpp"

_RULE_IDS_BY_FUNCTION = {
    ("concat_in_place_optimization::match", _BUFFER_FUSING): (
        "concat-fused-ops concat-is-output concat-shape-subgraph concat-input-is-output concat-producer-is-view "
        "concat-nested-axis concat-shared-producer concat-many-users concat-layout-mismatch concat-multi-blocked "
        "concat-block-misaligned concat-axis-padded concat-dyn-mixed concat-dyn-other-pad concat-onednn-spatial "
        "concat-onednn-misaligned concat-onednn-format concat-onednn"
    ),
    ("available_pred", _BUFFER_FUSING): "concat-producer-type",
    ("concat_in_place_optimization::optimize_cascade", _BUFFER_FUSING): "concat-in-place",
    ("crop_in_place_optimization::match", _BUFFER_FUSING): (
        "crop-is-output crop-fused-ops crop-shape-subgraph crop-constant crop-static-user crop-concat-user "
        "crop-dense-only-user crop-mvn-user crop-dyn-conv-gemm crop-reshape-not-sole crop-yields-to-reshape "
        "crop-runtime-lengths crop-variadic-chain crop-blocked-format"
    ),
    ("is_optimizable_padding_for_crop", _BUFFER_FUSING): (
        "crop-gemm-offset crop-input-padded crop-block-misaligned crop-onednn-user"
    ),
    ("crop_in_place_optimization::can_crop_be_optimized_along_feature", _BUFFER_FUSING): "crop-along-feature",
    ("crop_in_place_optimization::can_crop_be_optimized_simple_data_format", _BUFFER_FUSING): (
        "crop-simple-format crop-own-padding"
    ),
    ("crop_in_place_optimization::update_in_place_crop_padding_along_feature", _BUFFER_FUSING): (
        "crop-feature-reshape-dense-user"
    ),
    ("crop_in_place_optimization::update_in_place_crop_padding_simple_data_format", _BUFFER_FUSING): (
        "crop-dyn-deferred crop-reshape-indivisible adjust-dyn-base"
    ),
    ("can_reshape_be_optimized", _BUFFER_FUSING): "reshape-fused-ops reshape-dyn-pad-lost reshape-outer-pad-onednn",
    ("prepare_buffer_fusing::run", _BUFFER_FUSING): (
        "dynamic-needs-plain reorder-undone-by-permute permute-already-ordered"
    ),
    ("reshape_node::is_runtime_propagatable_padding", _RESHAPE): (
        "prop-axes-unknown prop-squeeze-crop-axis prop-axes-ok prop-not-crop prop-onednn-user prop-mvn-user "
        "prop-batch-no-pattern prop-batch-not-one prop-batch-kept prop-batch-absorbed prop-axis1-squeeze "
        "prop-not-last-axis prop-no-pattern prop-tail-mismatch prop-axis-dropped prop-tail-split"
    ),
    ("reshape_node::has_outer_padding_offset", _RESHAPE): (
        "outer-spatial-pad outer-feature-pad outer-batch-not-first outer-multi-blocked"
    ),
    ("reshape_node::is_in_place", _RESHAPE): (
        "reshape-is-output reshape-dyn-pad-propagates reshape-padded reshape-dense"
    ),
    ("reshape_node::adjust_output_padding", _RESHAPE): "adjust-static-batch",
    ("propagate_padding", "graph/reshape.cpp"): "pad-unsqueeze-insert pad-squeeze-padded-axis pad-squeeze-drop",
    ("remove_redundant_reorders::run", _REORDER_REMOVAL): (
        "reorder-fused-ops reorder-output-copied reorder-rank-after-crop reorder-dynamic reorder-fsv16-flat "
        "reorder-computes reorder-chain-lossy reorder-chain reorder-duplicate reorder-converts reorder-output-kept "
        "reorder-identical"
    ),
    ("layout::compatible", "runtime/layout.cpp"): "reorder-padded-input reorder-compatible reorder-moves-data",
    ("layout_optimizer::can_fuse_reorder", "graph/layout_optimizer.cpp"): "reorder-needed reorder-into-user",
    ("layout_optimizer::can_fuse_reorder_to_prev", "graph/layout_optimizer.cpp"): "reorder-into-producer",
    ("select_preferred_formats::run", "graph/graph_optimizer/select_preferred_formats.cpp"): "permute-onednn-conv",
    ("mark_runtime_skippable_nodes::run", "graph/graph_optimizer/mark_runtime_skippable_nodes.cpp"): "has-own-kernel",
    ("primitive_inst::do_runtime_skip_permute", _INSTANCE): "skip-permute",
    ("primitive_inst::do_runtime_skip_broadcast", _INSTANCE): "skip-broadcast",
    ("primitive_inst::do_runtime_skip_reorder", _INSTANCE): "skip-reorder",
    ("primitive_inst::do_runtime_skip_strided_slice", _INSTANCE): "skip-strided-slice",
    ("CreateStridedSliceOp", "plugin/ops/strided_slice.cpp"): "crop-is-strided-slice",
}

PLUGIN_FUNCTIONS = {
    rule_id: function for function, rule_ids in _RULE_IDS_BY_FUNCTION.items() for rule_id in rule_ids.split()
}
"""By rule id, the function's name and its file under src/plugins/intel_gpu/src."""
