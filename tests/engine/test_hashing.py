import pickle

from stridescope.ir.formula import Formula


def test_a_cached_hash_is_not_pickled():
    formula = Formula.from_function("tanh", 1, "f32")
    vars(formula)["_hash"] = hash(formula) + 1  # As in a process with another hash seed.
    assert pickle.loads(pickle.dumps(formula)) in {Formula.from_function("tanh", 1, "f32")}
