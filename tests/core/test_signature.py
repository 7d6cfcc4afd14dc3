"""Inputs, results and dynamic_shapes."""

import pytest
import torch
from support import ROWS, agree, dim, export
from torch.export import Dim, ShapesCollection

import kernship as ks
from kernship.testing.conformance.kernels import add_one, affine, affine_into

pytestmark = pytest.mark.usefixtures("emulated")


def pair(x, y):
    return add_one(x), add_one(y)


def ranges(*inputs, shapes, function=pair):
    return ks.capture(function, inputs, shapes).summary()["ranges"]


def test_true_shares_leading_dimensions_that_are_equal(capsys):
    assert ranges(torch.ones(3, 2), torch.ones(3), shapes=True) == {"x_0": [1, 8192]}
    assert "dimension 0 of x is taken to range from 1 to 8192" in capsys.readouterr().err
    expected = {"x_0": [1, 8192], "y_0": [1, 12000]}
    assert ranges(torch.ones(3), torch.ones(3000), shapes=True) == expected


def test_the_forms_that_torch_export_takes():
    x, y, n = torch.ones(4, 2), torch.ones(6), dim("n", 9)
    collection = ShapesCollection()
    collection[x] = {0: n}
    for shapes in ({"x": {0: n}}, ([n, 2], None), ({-2: n, 1: Dim.STATIC}, {}), collection):
        assert ranges(x, y, shapes=shapes) == {"n": [1, 9]}
    assert ranges(x, y, shapes=(None, [Dim.DYNAMIC(min=2, max=7)])) == {"y_0": [2, 7]}
    assert ranges(x, y, shapes={"xs": ({0: n}, None)}, function=lambda *xs: pair(*xs)) == {
        "n": [1, 9]
    }


def test_an_auto_dimension_is_fixed_only_if_the_code_needs_it():
    def wrapper(x):
        return affine(x, [*range(9000)][x.shape[1]], 0)

    assert [*ranges(torch.ones(4, 3), shapes=([Dim.AUTO] * 2,), function=wrapper)] == ["x_0"]


def test_derived_dimensions(kind):
    n = dim("n", 20)
    run = export(kind, pair, torch.ones(7), torch.ones(3), dynamic_shapes=([2 * n + 1], [n]))
    agree(run, pair, torch.randn(11), torch.randn(5))
    with pytest.raises(ks.Error, match="y must have shape"):
        run(torch.ones(11), torch.ones(4))
    with pytest.raises(ks.Error, match="dynamic_shapes requires"):
        run(torch.ones(12), torch.ones(5))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (({0: dim("n")},), "one entry for each of"),
        ({"z": None}, "one entry for each of"),
        (({3: dim("n")}, None), "x has 1 dimensions"),
        (({0: "n"}, None), "must be declared as a torch.export.Dim"),
        (({0: dim("n", 3)}, None), "outside its range 1 to 3"),
        (({0: 5}, None), "declared to be 5"),
        (({0: dim("n")}, {0: dim("n")}), "an earlier input makes it 4"),
        (({0: dim("n")}, {0: dim("n", 9)}), "different ranges"),
    ],
)
def test_bad_declarations(shapes, cause):
    with pytest.raises(ks.Error, match=rf"test_signature.py:\d+: .*{cause}"):
        ks.capture(pair, (torch.ones(4), torch.ones(6)), shapes)


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ((torch.ones(2), object()), {}, "input y has type object"),
        ((torch.ones(2),), {}, "do not fit the parameters"),
        ({"x": 1}, {}, "inputs must be a tuple"),
        ((torch.ones(2), torch.empty(2, dtype=torch.bits16)), {}, "bits16"),
        ((torch.ones(2), torch.ones(2)), {"archs": ["sm_11"]}, "unknown architecture"),
        ((torch.ones(2), torch.ones(2)), {"archs": []}, "archs is empty"),
    ],
)
def test_bad_arguments(inputs, options, cause):
    with pytest.raises(ks.Error, match=cause):
        ks.capture(pair, inputs, **options)


def test_nested_arguments_and_results(kind):
    def wrapper(batch, mode, nothing):
        first, (second,) = batch["first"], batch["rest"]
        return {"sum": [affine(first, len(mode), 0), None], "other": (add_one(second), 3)}

    def arguments(rows):
        return {"first": torch.randn(rows), "rest": [torch.randn(2)]}, "abc", None

    run = export(kind, wrapper, *arguments(4), dynamic_shapes={"batch": {"first": [dim("n")]}})
    given = arguments(9)
    torch.testing.assert_close(run(*given), wrapper(*given))
    with pytest.raises(ks.Error, match="mode was fixed to 'abc'"):
        run(given[0], "abcd", None)
    with pytest.raises(ks.Error, match="batch must be a dict with the keys"):
        run({"first": torch.ones(4)}, "abc", None)
    with pytest.raises(ks.Error, match="expected 3 arguments"):
        run(given[0])


def test_an_undeclared_integer_is_fixed(kind):
    run = export(kind, affine, torch.ones(4), 2, 3)
    with pytest.raises(ks.Error, match="scale was fixed to 2 at capture, got 5"):
        run(torch.ones(4), 5, 3)


def test_an_op_guards_strides():
    op = ks.capture(add_one, (torch.ones(4, 4),), ROWS)
    with pytest.raises(ks.Error, match="x must have strides"):
        op(torch.ones(4, 4).t())


def test_one_tensor_passed_twice_must_stay_one():
    def wrapper(x, y):
        return affine_into(x, y, 2 if x is y else 3, 0)

    x = torch.ones(4)
    op = ks.capture(wrapper, (x, x))
    assert op(x, x) is x
    assert x.tolist() == [2] * 4
    with pytest.raises(ks.Error, match="y must be the same object as x"):
        op(x, torch.ones(4))
    with pytest.raises(ks.Error, match="were one tensor at capture"):
        ks.capture(lambda x, y: affine_into(x, y, 2, 0), (x, x))(x, torch.ones(4))


def test_a_result_whose_rank_depends_on_a_size_is_refused(kind):
    with pytest.raises(ks.Error, match=r"rank 2 at rows = 4, but .* rank 1 at rows = 1"):
        export(kind, lambda x: add_one(x).squeeze(), torch.ones(4, 3), dynamic_shapes=ROWS)
