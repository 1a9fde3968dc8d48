"""Strings, maps, sequences and default values at the boundary of an ONNX model."""

import numpy as np
import onnx
import pytest

import stridescope
from models.model_factories import generate_floats, run_onnxruntime
from stridescope.errors import InputError, ModelError
from stridescope_inspector.cli.main import main
from support import assert_outputs_equal, get_device, import_onnxruntime

CLASSIFIER = """model (float[N, 2] x) => (string[N] label, seq(map(string, float[])) probabilities) {
    raw_label, scores = ai.onnx.ml.LinearClassifier<
        classlabels_strings = ["owl", "cat", "bär"], coefficients = [1., 0., 0., 1., -1., -1.],
        intercepts = [0., 0., 0.], post_transform = "SOFTMAX">(x)
    label = Cast<to = 8>(raw_label)
    probabilities = ai.onnx.ml.ZipMap<classlabels_strings = ["owl", "cat", "bär"]>(scores)
}"""
FEATURES = {"x": np.array([[2, 0], [0, 2], [-1, -1]], np.float32)}
WORDS = np.array([["b", "a", "?"], ["c", "", "b"]], object)


def compile_text(directory, text, ml_opset=3, ir_version=10, device="reference"):
    header = f'<ir_version: {ir_version}, opset_import: ["": 21, "ai.onnx.ml": {ml_opset}]>\n'
    onnx.save(onnx.parser.parse_model(header + text), path := directory / "model.onnx")
    return stridescope.compile(path, device), onnx.load(path)


def test_classifier_returns_string_labels_and_maps(tmp_path):
    model, proto = compile_text(tmp_path, CLASSIFIER)
    outputs, expected = model.run(FEATURES), run_onnxruntime(proto, FEATURES)
    assert outputs["label"].tolist() == ["owl", "cat", "bär"]
    assert outputs["probabilities"] == [pytest.approx(row) for row in expected["probabilities"]]
    verification = model.debug().verify()
    assert verification["ok"] and verification["oracle_note"] is None


@pytest.mark.slow
def test_run_command_saves_strings_and_maps_without_pickling(tmp_path):
    compile_text(tmp_path, CLASSIFIER)
    np.savez(tmp_path / "inputs.npz", **FEATURES)
    arguments = ["--inputs", str(tmp_path / "inputs.npz"), "--device", "reference", "-o", str(tmp_path / "out.npz")]
    assert main(["run", str(tmp_path / "model.onnx"), *arguments]) == 0
    saved = np.load(tmp_path / "out.npz")
    assert saved["probabilities.keys"][saved["probabilities"].argmax(1)].tolist() == saved["label"].tolist()


STRING_CASES = {
    "movement": (3, "string", 'c = Constant<value_strings = ["z"]>() t = Transpose(x) e = Equal(t, c) '
                 'd = Constant<value_string = "new">() w = Where(e, d, t) y = Concat<axis = 0>(w, t)'),
    "LabelEncoder": (3, "string", 'y = ai.onnx.ml.LabelEncoder<keys_strings = ["a"], values_strings = ["A"]>(x)'),
    "LabelEncoder-1": (1, "int64", 'y = ai.onnx.ml.LabelEncoder<classes_strings = ["a", "b", "a"]>(x)'),
    "CategoryMapper": (3, "string", 'i = ai.onnx.ml.CategoryMapper<cats_strings = ["a", "b"], cats_int64s = [7, 3]>(x) '
                       'y = ai.onnx.ml.CategoryMapper<cats_strings = ["p", "q"], cats_int64s = [3, 7]>(i)'),
    "OneHotEncoder": (3, "float", 'y = ai.onnx.ml.OneHotEncoder<cats_strings = ["c", "b"]>(x)'),
    "TfIdfVectorizer": (3, "float", 'y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 2, '
                        'max_skip_count = 0, ngram_counts = [0, 1], ngram_indexes = [0, 1], '
                        'pool_strings = ["b", "b", "a"]>(x)'),
}  # fmt: skip


@pytest.mark.parametrize(("ml_opset", "output_type", "body"), STRING_CASES.values(), ids=STRING_CASES)
def test_string_ops_match_onnxruntime(tmp_path, ml_opset, output_type, body):
    model, proto = compile_text(tmp_path, f"model (string[N, 3] x) => ({output_type}[] y) {{ {body} }}", ml_opset)
    assert_outputs_equal(model.run({"x": WORDS.astype(str)}), run_onnxruntime(proto, {"x": WORDS}))
    assert model.debug({}).verify()["oracle"] == "ONNX Runtime"
    with pytest.raises(InputError, match="'x' has values that are not strings; expected string"):
        model.run({"x": np.zeros((1, 3), np.int64)})
    mixed = {"x": np.array([[1.5, "b", None]], object)}
    assert_outputs_equal(model.run(mixed), run_onnxruntime(proto, mixed))


def test_string_ids_are_never_computed_on(tmp_path, monkeypatch):
    text = "model (string[N] x) => (float[N] y) { doubled = StringConcat(x, x) y = Cast<to = 1>(doubled) }"
    with pytest.raises(ModelError, match="this op is not supported on a string"):
        compile_text(tmp_path, text)
    import_onnxruntime()
    monkeypatch.delenv("STRIDESCOPE_NO_DELEGATION")
    assert compile_text(tmp_path, text)[0].run({"x": ["1", "25"]})["y"].tolist() == [11, 2525]


@pytest.mark.slow
def test_sequences_are_inputs_and_outputs(tmp_path):
    text = """model (seq(float[N, 2]) items, float[M, 2] x)
        => (seq(float[?, 2]) more, seq(float[?, 2]) same, float[?, 2] y) {
        negated = Neg(x)
        more = SequenceInsert(items, negated)
        same = Identity(items)
        joined = ConcatFromSequence<axis = 0>(more)
        y = Relu(joined)
    }"""
    model, x = compile_text(tmp_path, text, device=get_device())[0], generate_floats(1, 2)
    for items in ([generate_floats(3, 2), generate_floats(2, 2)], []):
        outputs = model.run({"items": items, "x": x})
        np.testing.assert_equal(outputs["more"], [*items, -x])
        np.testing.assert_equal(outputs["same"], items)
        np.testing.assert_equal(outputs["y"], np.maximum(np.concatenate([*items, -x]), 0))
    assert model.debug({}).verify()["ok"]
    with pytest.raises(InputError, match=r"'items\[0\]' has shape \[2, 3\]"):
        model.run({"items": [generate_floats(2, 3)], "x": x})


def test_default_value_is_a_constant_unless_the_input_is_provided(tmp_path):
    text = """model (float[6] x, int64[2] shape, float[K] bias) => (float[?, ?] y)
        <int64[2] shape = {2, 3}, float[1] bias = {10}> { matrix = Reshape(x, shape) y = Add(matrix, bias) }"""
    model, x = compile_text(tmp_path, text)[0], np.arange(6, dtype=np.float32)
    np.testing.assert_equal(model.run({"x": x, "shape": [3, 2], "bias": [1, 2]})["y"], np.add(x.reshape(3, 2), [1, 2]))
    assert model.debug().verify()["ok"]
    np.testing.assert_equal(model.run({"x": x})["y"], x.reshape(2, 3) + 10)
    assert [record["name"] for record in model.report(run=False)["inputs"]] == ["x"]
    with pytest.raises(InputError, match="no input 'bias'"):
        compile_text(tmp_path, text, ir_version=3)[0].run({"x": x, "bias": [1]})


def test_sequence_input_may_declare_no_rank(tmp_path):
    text = """model (seq(float[]) items, int64 index) => (float[] joined, float[] item) {
        joined = ConcatFromSequence<axis = -1>(items)
        selected = SequenceAt(items, index)
        item = Relu(selected)
    }"""
    model, proto = compile_text(tmp_path, text)
    for shapes in ([(2, 3), (2, 1)], [(4,), (1,), (2,)]):
        inputs = {"items": [generate_floats(*shape) for shape in shapes], "index": np.array(1)}
        assert_outputs_equal(model.run(inputs), run_onnxruntime(proto, inputs))


def test_optional_input_is_empty_if_it_is_none_or_omitted(tmp_path):
    text = """model (optional(float[2]) offset, float[2] x) => (float[2] y, optional(float[2]) copy) {
        has_offset = OptionalHasElement(offset)
        y = If(has_offset) <
            then_branch = then_body () => (float[2] u) { value = OptionalGetElement(offset) \n u = Add(x, value) },
            else_branch = else_body () => (float[2] v) { v = Neg(x) }>
        copy = Identity(offset)
    }"""
    model, x = compile_text(tmp_path, text)[0], np.float32([1, -2])
    assert_outputs_equal(model.run({"x": x, "offset": 2 * x}), {"y": 3 * x, "copy": 2 * x})
    for inputs in ({"x": x}, {"x": x, "offset": None}):
        outputs = model.run(inputs)
        assert outputs["y"].tolist() == [-1, 2] and outputs["copy"] is None


@pytest.mark.parametrize(
    ("element_type", "expression", "expected"),
    [("float[2]", "Neg(x)", [-1, -2]), ("seq(float[2])", "SequenceConstruct(x, x)", [[1, 2], [1, 2]])],
    ids=["tensor", "sequence"],
)
@pytest.mark.parametrize("device", ["reference", pytest.param(None, marks=pytest.mark.slow, id="device")])
def test_data_determines_whether_an_optional_is_empty(tmp_path, device, element_type, expression, expected):
    text = f"""model (float[2] x) => (optional({element_type}) y, bool has_element) {{
        total = ReduceSum<keepdims = 0>(x)
        condition = Cast<to = 9>(total)
        y = If(condition) <
            then_branch = then_body () => (optional({element_type}) u) {{ t = {expression} \n u = Optional(t) }},
            else_branch = else_body () => (optional({element_type}) v) {{ v = Optional<type = {element_type}>() }}>
        has_element = OptionalHasElement(y)
    }}"""
    model, _ = compile_text(tmp_path, text, device=device or get_device())
    outputs = model.run({"x": [1, 2]})
    assert np.array(outputs["y"]).tolist() == expected and outputs["has_element"]
    assert model.run({"x": [0, 0]}) == {"y": None, "has_element": False}
    assert model.debug().verify()["ok"]


def test_loop_fills_an_empty_optional(tmp_path):
    text = """model (int64 count, float[2] x) => (float[2] y) {
        empty = Optional<type = float[2]>()
        last = Loop(count, "", empty) <
            body = body (int64 i, bool c, optional(float[2]) total) => (bool d, optional(float[2]) result) {
                d = Identity(c)
                has_total = OptionalHasElement(total)
                sum = If(has_total) <
                    then_branch = then_body () => (float[2] u) { t = OptionalGetElement(total) \n u = Add(t, x) },
                    else_branch = else_body () => (float[2] v) { v = Identity(x) }>
                result = Optional(sum)
            }>
        y = OptionalGetElement(last)
    }"""
    model, _ = compile_text(tmp_path, text)
    assert model.run({"count": 3, "x": [1, 2]})["y"].tolist() == [3, 6]
    with pytest.raises(InputError, match="its input is an empty optional"):
        model.run({"count": 0, "x": [1, 2]})


MAP_CASES = {
    "string keys": ("string, float", 'DictVectorizer<string_vocabulary = ["a", "b", "c"]>', {"c": 2.5, "a": 1, "?": 3}),
    "integer keys": ("int64, float", "DictVectorizer<int64_vocabulary = [7, 3]>", {3: 0.1}),
    "dense cast": ("int64, float", "CastMap", {9: 1.5, -2: 4}),
    "sparse cast": ("int64, float", 'CastMap<cast_to = "TO_INT64", map_form = "SPARSE", max_map = 4>', {2: 1.5, 0: 4}),
}


@pytest.mark.parametrize(("map_types", "op", "items"), MAP_CASES.values(), ids=MAP_CASES)
def test_map_input(tmp_path, map_types, op, items):
    output_type = "int64" if "TO_INT64" in op else "float"
    model, proto = compile_text(
        tmp_path, f"model (map({map_types}) x) => ({output_type}[] y) {{ y = ai.onnx.ml.{op}(x) }}"
    )
    inputs = {"x": {key: float(value) for key, value in items.items()}}
    assert_outputs_equal(model.run(inputs), run_onnxruntime(proto, inputs))
    assert model.debug().verify()["ok"]
    assert model.report({})["summary"]["host_nodes"] == 1
    with pytest.raises(InputError, match="input 'x' must be a dict"):
        model.run({"x": [1.0]})


def test_sequence_holds_tensors_of_different_ranks(tmp_path):
    text = """model (float[2, 3] x, float[3] b, int64 index) => (seq(float[]) both, float[] y) {
        both = SequenceConstruct(x, b)
        y = SequenceAt(both, index)
    }"""
    inputs = {"x": generate_floats(2, 3), "b": generate_floats(3)}
    model, _ = compile_text(tmp_path, text)
    for index, expected in enumerate(inputs.values()):
        outputs = model.run(inputs | {"index": index})
        assert [item.tolist() for item in outputs["both"]] == [array.tolist() for array in inputs.values()]
        np.testing.assert_array_equal(outputs["y"], expected, strict=True)
