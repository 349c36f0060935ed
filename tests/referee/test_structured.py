"""Sparse inputs, indices with structure, packed weights, and quantisation."""

import pytest
import torch
from referee.judged import candidate, expect, judge, task

from kernelwright import tasks
from kernelwright.core.policy import Policy
from kernelwright.referee.calls.inputs import Inputs
from kernelwright.referee.isolation.machine import Machine
from kernelwright.referee.reference.oracle import Oracle
from kernelwright.referee.reference.tolerance import Expectation

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
MATRIX = "(torch.rand(40, 30) * (torch.arange(1200).view(40, 30) % 7 < 2))"


@pytest.fixture
def expectation_for(monkeypatch):
    monkeypatch.setattr("signal.alarm", lambda seconds: 0)

    def make(problem):
        oracle = Oracle(tasks.load(problem, Policy()), Machine(Policy()), seed=0)
        oracle.trace()
        return Expectation(oracle, oracle.case("own inputs", oracle.draw(0)))

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield make


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_input_is_held_as_plain_buffers_and_only_its_values_may_change(layout):
    dense = torch.rand(4, 6) * (torch.rand(4, 6) < 0.5)
    matrix = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if "b" in layout else None)
    inputs = Inputs.of(((matrix,), {})).map(torch.clone)
    (values,) = inputs.floating()
    inputs.buffers[values] *= 2
    (again,), _ = inputs.arguments()
    assert again.layout == matrix.layout
    assert torch.equal(again.to_dense(), 2 * dense)
    assert inputs.shufflable() == []


def test_the_values_of_a_sparse_input_are_probed():
    product = task("a, x: a @ x", f"{MATRIX}.to_sparse_csr(), torch.rand(30)")
    expect(judge(product, candidate("a, x: a.to_dense().abs() @ x")), "signed values")


def test_a_sparse_product_has_a_truth_in_float64_and_counts_only_stored_elements(expectation_for):
    expectation = expectation_for(task("a, x: a @ x", f"{MATRIX}.to_sparse_csr(), torch.rand(30, 5)"))
    oracle, stored = expectation.oracle, 344
    assert oracle.truth(expectation.case)["output"].dtype == torch.float64
    assert oracle.traits.flops == {"float32": 2 * stored * 5}
    assert oracle.bytes_moved >= stored * (4 + 8) + 4 * 5 * (30 + 40)


def test_indices_are_never_changed_into_an_invalid_sparse_tensor():
    parts = f"(a := {MATRIX}.to_sparse_csr()).crow_indices(), a.col_indices(), a.values(), torch.rand(30)"
    product = task("starts, columns, values, x: torch.sparse_csr_tensor(starts, columns, values, (40, 30)) @ x", parts)
    relies_on_order = """starts, columns, values, x:
        rows = torch.arange(40).repeat_interleave(starts.diff())
        assert ((rows * 30 + columns).diff() > 0).all()
        return torch.zeros(40).index_add(0, rows, values * x[columns])
    """
    verdict = judge(product, candidate(relies_on_order))
    expect(verdict, "accepted")
    assert [probe.outcome for probe in verdict.probes if probe.name == "other integers and masks"] == ["skipped"]


def test_a_stale_copy_of_packed_weights_is_caught():
    init = 'self.register_buffer("packed", torch.randint(256, (8, 16), dtype=torch.uint8))'
    linear = task("x: x @ (self.packed & 15).float()", "torch.randn(3, 8)", init)
    expect(judge(linear, candidate("x: x @ self.codes", "self.codes = (self.packed & 15).float()")), "load_state_dict")


def packed(codes):
    return (codes.to(torch.int32).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4, dtype=torch.int32)).sum(-1).int()


QUANTISE = """x, rotation:
    y = x @ rotation
    codes = (7 * y / y.abs().amax(-1, keepdim=True)).round() + 8
    words = (codes.to(torch.int32).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4, dtype=torch.int32)).sum(-1).int()
    return words, codes / 7
"""


def test_quantisation_is_right_to_the_last_bit_except_at_ties(expectation_for):
    expectation = expectation_for(task(QUANTISE, "torch.randn(8192, 64), torch.randn(64, 64)"))
    x, rotation = expectation.case.inputs.values()
    y = x.double() @ rotation.double()
    exact = 7 * y / y.abs().amax(-1, keepdim=True)

    def fault(codes, words=None):
        return expectation.fault_in({"output[0]": packed(codes if words is None else words), "output[1]": codes / 7})

    def rounded(error):
        return (exact + error * torch.randn_like(exact).sign()).round().float() + 8

    honest, right = rounded(1e-5), expectation.tensors["output[1]"].mul(7).round()
    assert (honest != right).any()
    assert fault(honest) is None
    assert "output[0]" in fault(rounded(1e-3))
    assert "output[1]" in fault(rounded(1e-3), words=right)
    row, column = (honest != right).nonzero()[0].tolist()
    for place, step in ((column, 2 * (honest - right)[row, column]), (column ^ 1, 1)):  # too far; the tie's neighbour
        wrong = right.clone()
        wrong[row, place] = (wrong[row, place] + step) % 16
        assert "output[0] is wrong in 1 of" in fault(right, words=wrong)


def test_whole_numbers_are_no_ties(expectation_for):
    expectation = expectation_for(task("x: x.floor().long()", "torch.randint(-9, 9, (500,)).float()"))
    assert expectation.fault_in({"output": expectation.tensors["output"] - (torch.arange(500) == 7).long()})
