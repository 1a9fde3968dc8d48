"""Single-layer IR cases for detection heads and image preprocessing. Importing the module adds them to CASES."""

import numpy as np

from models.model_factories import generate_floats, generate_integers
from models.openvino_cases import CASES, F, add_cases

__all__ = ["CASES"]


def add_prior_box_cases():
    sizes, common = [np.int64([3, 5]), [60, 80]], {"offset": 0.25, "aspect_ratio": (2.0, 3.0), "flip": [True, False]}
    sized = common | {"min_size": (16.0, 30.0), "max_size": (32.0, 50.0), "variance": [(0.1, 0.1, 0.2, 0.2), 0.3]}
    add_cases("PriorBox", [1, 8], sizes, step=[0, 16], clip=[True, False], **sized)
    add_cases("PriorBox", 8, sizes, step=16, oracle="reference", min_max_aspect_ratios_order=False, **sized)
    add_cases("PriorBox", 8, sizes, step=[-1, 0.2], scale_all_sizes=False, min_size=(0.2, 0.3), **common)
    dense = {"fixed_size": (31.0, 64.0), "density": (3.0, 2.0), "step": 16}
    add_cases("PriorBox", 8, sizes, **dense, **common)
    add_cases("PriorBox", 8, sizes, **dense, offset=0.5, fixed_ratio=2.0)
    clustered = {"width": (9.0, 70.0), "height": (15.0, 40.0), "offset": 0.25, "clip": [True, False]}
    add_cases("PriorBoxClustered", 1, sizes, step=[0, 16], variance=(0.1, 0.1, 0.2, 0.2), **clustered)
    add_cases("PriorBoxClustered", 1, sizes, step_w=10, step_h=20, **clustered)


def add_detection_cases():
    rng, image_count, prior_count, class_count = np.random.default_rng(0), 2, 20, 3
    low = rng.uniform(-0.1, 0.5, (prior_count, 2))
    boxes = np.hstack([low, low + rng.uniform(0.3, 0.6, low.shape)])
    priors = F([[boxes.ravel(), np.tile([0.1, 0.1, 0.2, 0.2], prior_count)]])
    offsets, scores = generate_floats(image_count, 4 * prior_count), rng.random((2, class_count * prior_count), F)
    code_types = [f"caffe.PriorBoxParameter.{name}" for name in ("CORNER", "CENTER_SIZE")]
    common = {"nms_threshold": 0.4, "confidence_threshold": 0.3, "normalized": True, "keep_top_k": 30}
    inputs = [offsets, scores, priors]
    limits = {"keep_top_k": [-1, 5, 50], "top_k": [-1, 6], "background_label_id": [0, 1, -1]}
    add_cases("DetectionOutput", 8, inputs, code_type=code_types, **common | limits)
    add_cases("DetectionOutput", 8, inputs, decrease_label_id=True, top_k=[-1, 6], **common)
    clips = {"clip_before_nms": [True, False], "clip_after_nms": [True, False]}
    add_cases("DetectionOutput", 1, inputs, num_classes=class_count, **clips, **common)
    add_cases("DetectionOutput", 8, [offsets / 4, scores, priors[:, :1]], variance_encoded_in_target=True, **common)
    class_offsets = generate_floats(image_count, 4 * class_count * prior_count)
    add_cases("DetectionOutput", 8, [class_offsets, scores, priors], share_location=False, **common)
    pixel_priors = F([[np.pad(boxes * [80, 60, 80, 60], ((0, 0), (1, 0))).ravel()]])
    pixels = {"normalized": False, "input_width": 80, "input_height": 60, "variance_encoded_in_target": True}
    add_cases("DetectionOutput", 8, [offsets / 4, scores, pixel_priors], **common | pixels)
    refinement = [rng.random((image_count, 2 * prior_count), F), offsets[::-1].copy()]
    refined_inputs = [offsets, scores, priors.repeat(image_count, 0), *refinement]
    add_cases("DetectionOutput", 8, refined_inputs, objectness_score=0.4, code_type=code_types, **common)


def add_yolo_cases():
    x, common = generate_floats(2, 21, 3, 4), {"coords": 4, "classes": 2, "axis": 1, "anchors": (10.0, 13.0)}
    add_cases("RegionYolo", 1, [x], do_softmax=False, num=6, mask=(3, 4, 5), end_axis=3, **common)
    add_cases("RegionYolo", 1, [x], do_softmax=True, num=3, mask="", end_axis=[2, 3, -1], **common)
    add_cases("ReorgYolo", 2, [generate_floats(2, 36, 6, 12)], stride=[(2, 2), (3, 3)])
    windows = {"sizes": (2, 3), "strides": [(1, 1), (2, 3)], "rates": [(1, 1), (3, 2)]}
    auto_pads = ["valid", "same_upper", "same_lower"]
    add_cases("ExtractImagePatches", 3, [generate_floats(2, 3, 7, 10)], auto_pad=auto_pads, **windows)


def add_color_cases():
    for dtype in (np.uint8, F):
        image, luma, chroma = (
            generate_integers(0, 256, 2, *shape).astype(dtype) for shape in ((9, 4, 1), (6, 4, 1), (3, 2, 2))
        )
        add_cases("NV12toRGB NV12toBGR", 8, [image], [luma, chroma])
        add_cases("I420toRGB I420toBGR", 8, [image], [luma, chroma[..., :1], chroma[..., 1:]])


for add_family in (add_prior_box_cases, add_detection_cases, add_yolo_cases, add_color_cases):
    add_family()
