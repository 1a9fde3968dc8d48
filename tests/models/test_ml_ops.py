"""The ops of `ai.onnx.ml` and TfIdfVectorizer, against ONNX Runtime and the specification's formulas."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.numpy_helper import from_array

from models.model_factories import generate_floats, generate_integers
from models.single_node import assert_matches_onnxruntime, run_node
from stridescope.errors import InputError, ModelError

ML = "ai.onnx.ml."
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
DTYPES = (np.float32, np.float64, np.int32, np.int64)
LABELS = [7, 2**40 + 1, -3, 5]
SAMPLES = generate_integers(-2, 3, 40, 4)


def make_parameters(count, seed=0, scale=1.0, offset=0.0):
    return (generate_floats(count, seed=seed) * scale + offset).tolist()


def make_svm_attributes(class_count, kernel="RBF", has_probabilities=False):
    vector_counts, pair_count = [2, 3, 1, 2][:class_count], class_count * (class_count - 1) // 2
    calibration = {"prob_a": make_parameters(pair_count, 3, 0.3, -1.5), "prob_b": make_parameters(pair_count, 4, 0.2)}
    return {
        "classlabels_ints": LABELS[:class_count],
        "vectors_per_class": vector_counts,
        "support_vectors": make_parameters(4 * sum(vector_counts)),
        "coefficients": make_parameters((class_count - 1) * sum(vector_counts), 1),
        "rho": make_parameters(pair_count, 2, 0.2),
        "kernel_type": kernel,
        "kernel_params": [0.1, 0.5, 3.0],
    } | (calibration if has_probabilities else {})


def make_tree_attributes(prefix, target_ids, modes=MODES, scale=1.0, offset=0.0, is_sparse=False):
    """Three complete trees of depth 2. Each leaf has a weight for every target, or for one if `is_sparse`."""
    random = np.random.default_rng(0)
    leaves = list(itertools.product(range(3), range(3, 7), target_ids))[:: len(target_ids) + 1 if is_sparse else 1]
    tree_ids, node_ids, leaf_targets = map(list, zip(*leaves, strict=True))
    node_modes = [str(random.choice(modes)) if index % 7 < 3 else "LEAF" for index in range(21)]
    return {
        "nodes_treeids": np.repeat(range(3), 7).tolist(),
        "nodes_nodeids": [*range(7)] * 3,
        "nodes_modes": node_modes,
        "nodes_featureids": random.integers(0, 4, 21).tolist(),
        "nodes_values": random.integers(-1, 2, 21).astype(float).tolist(),
        "nodes_truenodeids": [1, 3, 5, 0, 0, 0, 0] * 3,
        "nodes_falsenodeids": [2, 4, 6, 0, 0, 0, 0] * 3,
        "nodes_hitrates": [1.0] * 21,
        "nodes_missing_value_tracks_true": [int(mode == "BRANCH_NEQ" or random.integers(2)) for mode in node_modes],
        f"{prefix}_treeids": tree_ids,
        f"{prefix}_nodeids": node_ids,
        f"{prefix}_ids": leaf_targets,
        f"{prefix}_weights": make_parameters(len(leaves), 1, scale, offset),
    }


def make_stump_attributes(prefix, mode="BRANCH_LEQ", threshold=0.0, **overrides):
    """One comparison of feature 0. Its true leaf has the weight 1 for target 0, and its false leaf 2."""
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": [mode, "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [threshold, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{prefix}_treeids": [0, 0],
        f"{prefix}_nodeids": [1, 2],
        f"{prefix}_ids": [0, 0],
        f"{prefix}_weights": [1.0, 2.0],
    } | overrides


def make_samples(dtype):
    samples = SAMPLES.astype(dtype)
    if samples.dtype.kind == "f":
        samples[::3, ::2] = np.nan
    return samples


def get_weight_range(transform):
    """PROBIT is defined on (0, 1), and ONNX Runtime's formula cancels in f32 near 0.5."""
    return {"scale": 0.002, "offset": 0.02} if transform == "PROBIT" else {}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform):
    parameters = {
        "coefficients": make_parameters(12, scale=0.005 if transform == "PROBIT" else 1),
        "intercepts": [0.1, 0.2, 0.8],
        "post_transform": transform,
    }
    for x in (SAMPLES, SAMPLES[0], SAMPLES[:0]):
        assert_matches_onnxruntime(f"{ML}LinearRegressor", [x.astype(np.float32)], targets=3, **parameters)
    for dtype, multi_class in zip(DTYPES, (0, 1, 0, 1), strict=True):
        options = {"classlabels_ints": LABELS[:3], "multi_class": multi_class}
        assert_matches_onnxruntime(f"{ML}LinearClassifier", [SAMPLES.astype(dtype)], 2, **parameters, **options)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_linear_classifier_with_one_score(transform):
    parameters = {"coefficients": make_parameters(4), "intercepts": [0.1], "classlabels_ints": LABELS[:2]}
    assert_matches_onnxruntime(
        f"{ML}LinearClassifier", [generate_floats(9, 4)], 2, post_transform=transform, **parameters
    )


@pytest.mark.parametrize(("class_count", "has_probabilities"), list(itertools.product((2, 3, 4), (False, True))))
def test_svm_classifier(class_count, has_probabilities):
    transforms = TRANSFORMS[:4] if has_probabilities or class_count > 2 else ("NONE", "LOGISTIC")
    for (kernel, dtype), transform in itertools.product(zip(KERNELS, DTYPES, strict=True), transforms):
        attributes = make_svm_attributes(class_count, kernel, has_probabilities)
        x = SAMPLES.astype(dtype)
        assert_matches_onnxruntime(f"{ML}SVMClassifier", [x], 2, post_transform=transform, dynamic=(0, 1), **attributes)


@pytest.mark.parametrize("class_count", [2, 3])
def test_svm_classifier_without_support_vectors(class_count):
    parameters = {"coefficients": make_parameters(4 * class_count), "rho": [0.3], "kernel_params": [0.0] * 3}
    labels = LABELS[:class_count]
    assert_matches_onnxruntime(f"{ML}SVMClassifier", [generate_floats(20, 4)], 2, classlabels_ints=labels, **parameters)


def test_svm_classifier_recovers_consistent_probabilities():
    expected = np.array([0.5, 0.3, 0.2])
    first, second = np.triu_indices(3, 1)
    calibration = {"prob_a": [0.0] * 3, "prob_b": np.log(expected[second] / expected[first]).tolist()}
    _, probabilities = run_node(
        f"{ML}SVMClassifier", [generate_floats(2, 4)], 2, **make_svm_attributes(3), **calibration
    )
    assert_allclose(probabilities, [expected] * 2, atol=5e-3)


@pytest.mark.parametrize(("kernel", "one_class"), list(itertools.product(KERNELS, (0, 1))))
def test_svm_regressor(kernel, one_class):
    options = {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 2.0], "rho": [0.1], "one_class": one_class}
    for vectors in ({"n_supports": 4, "support_vectors": make_parameters(16)}, {"n_supports": 0}):
        coefficients = make_parameters(4, 1)
        assert_matches_onnxruntime(
            f"{ML}SVMRegressor", [generate_floats(9, 4)], coefficients=coefficients, **vectors, **options
        )


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_tree_regressor(aggregate):
    for transform, dtype, is_sparse in itertools.product(TRANSFORMS, DTYPES[:2], (False, True)):
        attributes = make_tree_attributes("target", range(3), is_sparse=is_sparse, **get_weight_range(transform))
        options = {"aggregate_function": aggregate, "post_transform": transform}
        # ONNX Runtime drops the base value of a target that no leaf contributes to.
        options["base_values"] = None if is_sparse else [0.1, 0.2, 0.8]
        op = f"{ML}TreeEnsembleRegressor"
        assert_matches_onnxruntime(op, [make_samples(dtype)], n_targets=3, **attributes, **options)


@pytest.mark.parametrize("mode", MODES)
def test_tree_modes(mode):
    attributes = make_tree_attributes("target", [0], [mode])
    x = make_samples(np.float32)
    assert_matches_onnxruntime(f"{ML}TreeEnsembleRegressor", [x], ml_opset=1, n_targets=1, **attributes)


def test_tree_regressor_with_tensor_attributes():
    attributes = make_tree_attributes("target", [0, 1]) | {"base_values": [0.5, 2.0]}
    for name in ("nodes_values", "target_weights", "base_values", "nodes_hitrates"):
        attributes[f"{name}_as_tensor"] = from_array(np.array(attributes.pop(name)) + 1e-12)
    assert_matches_onnxruntime(f"{ML}TreeEnsembleRegressor", [make_samples(np.float64)], n_targets=2, **attributes)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_multiclass_tree_classifier(transform):
    for dtype, is_sparse, base_values in itertools.product(DTYPES[::3], (False, True), (None, [0.1, 0.2, 0.8])):
        attributes = make_tree_attributes("class", range(3), is_sparse=is_sparse, **get_weight_range(transform))
        options = {"classlabels_int64s": LABELS[:3], "post_transform": transform, "base_values": base_values}
        assert_matches_onnxruntime(f"{ML}TreeEnsembleClassifier", [make_samples(dtype)], 2, **attributes, **options)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize(("class_id", "base_values"), [(0, None), (0, [0.1]), (1, None)], ids=str)
def test_binary_tree_classifier(transform, class_id, base_values):
    for weight_range in ({}, {"scale": 0.05, "offset": 0.17}):
        attributes = make_tree_attributes("class", [class_id], **weight_range)
        options = {"classlabels_int64s": LABELS[:2], "post_transform": transform, "base_values": base_values}
        x = make_samples(np.float32)
        assert_matches_onnxruntime(f"{ML}TreeEnsembleClassifier", [x], 2, **attributes, **options)


def test_binary_tree_classifier_with_weights_for_both_classes():
    attributes = make_stump_attributes("class", class_ids=[0, 1], base_values=[0.25, 0.5], classlabels_int64s=[7, 9])
    labels, scores = run_node(f"{ML}TreeEnsembleClassifier", [np.float32([[-1], [1]])], 2, **attributes)
    assert_array_equal(labels, [7, 9])
    assert_array_equal(scores, [[1.25, 0.5], [0.25, 2.5]])


def make_ensemble_attributes(dtype):
    return {
        "ml_opset": 5,
        "n_targets": 2,
        "tree_roots": [0, 3, 6],
        "nodes_modes": from_array(np.uint8([0, 6, 1, 6, 2, 3, 4])),
        "nodes_featureids": [0, 1, 2, 3, 0, 1, 2],
        "nodes_splits": from_array(np.array([0, 0, 1, 0, -1, 0, 1], dtype)),
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6, 1],
        "nodes_trueleafs": [0, 1, 1, 0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7, 2],
        "nodes_falseleafs": [0, 1, 1, 0, 1, 1, 1],
        "nodes_missing_value_tracks_true": [1, 0, 0, 1, 0, 1, 0],
        "membership_values": from_array(np.array([1, 2, np.nan, -2, 0, 1, np.nan], dtype)),
        "leaf_targetids": [0, 1] * 4,
        "leaf_weights": from_array(np.linspace(0.02, 0.08, 8, dtype=dtype)),
    }


@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensemble(aggregate):
    for dtype, transform in itertools.product(DTYPES[:2], (0, 3)):
        options = {"aggregate_function": aggregate, "post_transform": transform}
        assert_matches_onnxruntime(
            f"{ML}TreeEnsemble", [make_samples(dtype)], **make_ensemble_attributes(dtype), **options
        )


def test_tree_ensemble_transforms_follow_the_specified_enumeration():
    """ONNX Runtime swaps the values 1 and 2."""
    x, attributes = make_samples(np.float64), make_ensemble_attributes(np.float64)
    scores, softmax, logistic = (
        run_node(f"{ML}TreeEnsemble", [x], post_transform=k, **attributes)[0] for k in range(3)
    )
    assert_allclose(softmax, np.exp(scores) / np.exp(scores).sum(1, keepdims=True))
    assert_allclose(logistic, 1 / (1 + np.exp(-scores)))


def test_base_value_is_added_to_a_target_without_leaves():
    attributes = make_stump_attributes("target", n_targets=2, base_values=[0.25, 0.5])
    [y] = run_node(f"{ML}TreeEnsembleRegressor", [np.float32([[-1], [1]])], **attributes)
    assert_array_equal(y, [[1.25, 0.5], [2.25, 0.5]])


def test_missing_value_takes_the_false_branch_by_default():
    attributes = make_stump_attributes("target", "BRANCH_NEQ")
    [y] = run_node(f"{ML}TreeEnsembleRegressor", [np.float32([[np.nan], [1], [0]])], n_targets=1, **attributes)
    assert_array_equal(y, [[2], [1], [2]])


FEATURE_CASES = {
    "extractor": ("ArrayFeatureExtractor", [SAMPLES + 2**60, np.int64([[3, 0], [1, 1]])], {}),
    "extractor rank 1": ("ArrayFeatureExtractor", [generate_floats(5), np.int64([3, 0])], {}),
    "extractor rank 3": ("ArrayFeatureExtractor", [generate_floats(2, 3, 5), np.int64(4)], {}),
    "binarizer": ("Binarizer", [generate_floats(3, 4)], {"threshold": 0.3}),
    "binarizer default": ("Binarizer", [generate_floats(3, 4)], {}),
    "vectorizer": ("FeatureVectorizer", [SAMPLES, SAMPLES, SAMPLES.reshape(-1, 2, 2)], {"inputdimensions": [2, 6, 4]}),
    "vectorizer rank 1": ("FeatureVectorizer", [generate_floats(3), generate_floats(2)], {"inputdimensions": [3, 2]}),
    "imputer NaN": (
        "Imputer",
        [make_samples(np.float32)],
        {"imputed_value_floats": [5.0, 6.0, 7.0, 8.0], "replaced_value_float": np.nan},
    ),
    "imputer int64": ("Imputer", [SAMPLES], {"imputed_value_int64s": [2**60 + 1], "replaced_value_int64": -1}),
    "encoder int64": (
        "LabelEncoder",
        [SAMPLES],
        {"keys_int64s": [2, -1, 2], "values_int64s": [2**60 + 1, 4, 5], "default_int64": 9},
    ),
    "encoder NaN": (
        "LabelEncoder",
        [make_samples(np.float32)],
        {"keys_floats": [np.nan, 1.0], "values_floats": [3.0, 4.0], "ml_opset": 4},
    ),
    "encoder tensors": (
        "LabelEncoder",
        [SAMPLES],
        {
            "keys_tensor": from_array(np.int64([0, 1])),
            "values_tensor": from_array(np.float64([0.1, 0.2])),
            "default_tensor": from_array(np.float64([7])),
            "ml_opset": 4,
        },
    ),
    "one-hot": ("OneHotEncoder", [SAMPLES], {"cats_int64s": [2, -1, 0, 2]}),
    "one-hot floats": ("OneHotEncoder", [generate_floats(2, 3, 4)], {"cats_int64s": [1, -1, 0]}),
    **{
        f"normalizer {norm} {x.dtype}": ("Normalizer", [x], {"norm": norm})
        for norm in ("MAX", "L1", "L2")
        for x in (np.vstack([SAMPLES, [[0] * 4, [-1, -2, -3, -4]]]), generate_floats(5))
    },
    **{
        f"scaler {x.dtype}": ("Scaler", [x], {"offset": make_parameters(4), "scale": make_parameters(4, 1)})
        for x in map(SAMPLES.astype, DTYPES)
    },
}


@pytest.mark.parametrize(("name", "inputs", "attributes"), FEATURE_CASES.values(), ids=FEATURE_CASES.keys())
def test_feature_ops(name, inputs, attributes):
    assert_matches_onnxruntime(ML + name, inputs, **attributes)


LARGE_INTEGER_CASES = {
    "Binarizer": ({"threshold": 2.0**24}, [0, 1]),
    "Scaler": ({"offset": [2.0**24], "scale": [3.0]}, [0, 3]),
    "LinearRegressor": ({"coefficients": [1.0], "intercepts": [-(2.0**24)]}, [0, 1]),
    "TreeEnsembleRegressor": (make_stump_attributes("target", threshold=2.0**24, n_targets=1), [1, 2]),
    "OneHotEncoder": ({"cats_int64s": [2**24 + 1]}, [0, 1]),
}


@pytest.mark.parametrize("name", LARGE_INTEGER_CASES)
def test_integers_do_not_pass_through_f32(name):
    attributes, expected = LARGE_INTEGER_CASES[name]
    [y] = run_node(ML + name, [np.int32([[2**24], [2**24 + 1]])], **attributes)
    assert_array_equal(y.ravel(), expected)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tfidf_vectorizer(mode):
    pool = {"pool_int64s": [0, 2, 1, 0, -1, 1, 0, 0, 1, 0, 2, 0, 0, 0], "ngram_counts": [0, 2, 8], "mode": mode}
    pool |= {"ngram_indexes": [6, 0, 5, 1, 8, 2, 3], "weights": make_parameters(7)}
    for (low, high), skip_count in itertools.product([(1, 1), (1, 3), (2, 2), (2, 3)], (0, 2)):
        lengths = {"min_gram_length": low, "max_gram_length": high, "max_skip_count": skip_count}
        for x in (SAMPLES.reshape(4, 40), SAMPLES[0].astype(np.int32)):
            assert_matches_onnxruntime("TfIdfVectorizer", [x], **pool, **lengths)


REJECTED_CASES = {
    "ignored transform": ("LinearRegressor", {"coefficients": [1.0], "post_transform": "LOGISTIC"}, "LOGISTIC"),
    "unknown transform": ("LinearRegressor", {"coefficients": [1.0], "post_transform": "SQUARE"}, "SQUARE"),
    "feature count": ("LinearRegressor", {"coefficients": [1.0, 2.0]}, "must have 2 features"),
    "unknown attribute": ("Scaler", {"scale": [1.0], "offset": [0.0], "axis": 1}, "'axis'"),
    "cycle": (
        "TreeEnsembleRegressor",
        make_stump_attributes("target", nodes_truenodeids=[0] * 3, n_targets=1),
        "cycle",
    ),
    "missing child": (
        "TreeEnsembleRegressor",
        make_stump_attributes("target", nodes_truenodeids=[9] * 3, n_targets=1),
        "tree 0 has no node 9",
    ),
    "feature index": (
        "TreeEnsembleRegressor",
        make_stump_attributes("target", nodes_featureids=[1] * 3, n_targets=1),
        "has no feature 1",
    ),
}


@pytest.mark.parametrize(("name", "attributes", "message"), REJECTED_CASES.values(), ids=REJECTED_CASES.keys())
def test_invalid_or_ambiguous_node_is_rejected(name, attributes, message):
    with pytest.raises(ModelError, match=message):
        run_node(ML + name, [generate_floats(2, 1)], **attributes)


def test_unknown_category_is_an_error():
    with pytest.raises(InputError, match="5 is not in 'cats_int64s'"):
        run_node(f"{ML}OneHotEncoder", [np.int64([1, 5])], cats_int64s=[1], zeros=0)
