"""Scopes, Programs and ops wired by name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from tests.helpers import lod_of, ragged


def test_a_child_reads_its_parents_variables_and_writes_its_own():
    parent = lt.Scope({"w": 1})
    child = parent.new_scope().new_scope()
    assert (child["w"], child.find_scope("w")) == (1, parent)
    child["w"] = 2
    assert (child["w"], parent["w"]) == (2, 1)
    with pytest.raises(KeyError, match="No variable 'x'"):
        child["x"]


def test_infer_shape_then_run(rng):
    scope = lt.Scope({"a": ragged(rng, [1, 2], 3), "b": ragged(rng, [2, 0], 3), "w": np.eye(3, 5)})
    program = lt.Program(
        [
            lt.SequenceConcatOp(axis=0, level=0, inputs=["a", "b"], outputs=["ab"]),
            lt.MatMulOp(inputs=["ab", "w"], outputs=["y"]),
        ]
    )
    assert program.inputs == ("a", "b", "w")
    program.infer_shape(scope)
    assert scope["y"].shape == (2, None, 5)
    with pytest.raises(RuntimeError, match="only its shape"):
        program.ops[1].run(scope)
    program.run(scope)
    assert lod_of(scope["y"]) == [[0, 3, 5]]
    assert_array_equal(scope["y"].data[1:3, :3], scope["b"].data)


def running_product():
    net = lt.Program(
        [
            lt.MatMulOp(inputs=["h_pre", "u"], outputs=["hu"]),
            lt.ElementwiseOp("add", inputs=["x_t", "hu"], outputs=["h"]),
        ]
    )
    links = [lt.Link("x", "x_t")], [lt.Link("y", "h")]
    return lt.RecurrentOp.linked(net, *links, [lt.Memory("h", "h_pre", "boot")])


def test_step_scopes_show_every_step_without_padding(rng):
    x, boot = ragged(rng, [1, 3, 0], 2), rng.normal(size=(3, 2))
    scope, op = lt.Scope({"x": x, "boot": boot, "u": np.eye(2) / 2}), running_product()
    op.infer_shape(scope)
    assert scope["y"].shape == (3, None, 2)
    op.run(scope)
    first, second, third = scope["step_scopes"]
    assert [len(step["x_t"]) for step in (first, second, third)] == [2, 1, 1]
    assert_array_equal(first["h_pre"], boot[[1, 0]])
    assert_array_equal(third["h_pre"], second["h"])
    assert_array_equal(third["u"], scope["u"])
    assert_allclose(scope["h@FINAL"], [x[0][0] + boot[0] / 2, third["h"][0], boot[2]])

    scope["y@GRAD"] = lt.LoDTensor(np.ones((4, 2)), x.lod)
    lt.RecurrentGradientOp.of(op).run(scope)
    assert_allclose(scope["x@GRAD"].data[:, 0], [1, 1.75, 1.5, 1])
    assert_allclose(scope["boot@GRAD"].data[:, 0], [0.5, 0.875, 0])


def test_a_memory_must_keep_its_shape():
    scope = lt.Scope({"x": np.zeros((4, 3, 5)), "boot": np.zeros((3, 2)), "u": np.zeros((2, 5))})
    with pytest.raises(ValueError, match="keep their shape"):
        running_product().run(scope)
