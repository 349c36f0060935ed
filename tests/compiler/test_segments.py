"""Sums over runs of uneven length: CSR matrices, and `embedding_bag` with offsets."""

import pytest
import torch
import torch.nn.functional as F
from compiling import GPU, LANGUAGES, assert_builds, assert_same, check, device_for, load, plan_for
from emulated_hopper import hopper_backend

from kernelwright.compiler.codegen.cuda.backend import CudaBackend
from kernelwright.compiler.codegen.loader import run_source
from kernelwright.compiler.frontend.guards import NotCapturable
from kernelwright.compiler.ir.program import Library

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def matrix_for(language, seed=0, dtype=torch.float64):
    """Its first and last rows are empty, and one is full."""
    torch.manual_seed(seed)
    dense = torch.randn(23, 150, dtype=dtype) * (torch.rand(23, 150) < 0.1 * torch.rand(23, 1))
    dense[0], dense[-1], dense[5] = 0, 0, torch.randn(150)
    return dense.to(device_for(language)).to_sparse_csr()


def step(matrix, x):
    return (matrix @ x).relu() + torch.mv(matrix, x.square())


def layer(matrix, x):
    return torch.sparse.mm(matrix, x.tanh()) * matrix.shape[0]


@pytest.mark.parametrize(("function", "shape"), [(step, (150,)), (layer, (150, 37))])
@pytest.mark.parametrize("language", LANGUAGES)
def test_a_csr_product_is_right_on_each_schedule_and_as_a_library_call(language, function, shape):
    matrix, x = matrix_for(language), torch.randn(shape, dtype=torch.float64, device=device_for(language))
    x[7] = torch.nan  # which only the rows that store column 7 may see
    plan = plan_for(function, (matrix, x), language)
    assert not any(isinstance(each, Library) for each in plan.steps.values())
    key, kernel = next((key, kernel) for key, kernel in plan.kernels.items() if kernel.is_segmented)
    first = plan.defaults()[key]
    others = [*plan.backend.neighbours(kernel, first)][:: 1 if language == "cpp" else 4]
    jobs = [(plan, plan.defaults() | {key: each}) for each in (first, *others[:3])] + [(plan.without(["calls"]), None)]
    for each, schedules in jobs:
        loaded = load(each, function, schedules)
        with torch.no_grad():
            assert_same(loaded.fast(matrix, x), function(matrix, x))
        assert loaded.runs == [1]


@pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper, or no GPU")
@pytest.mark.parametrize(("function", "shape"), [(step, (150,)), (layer, (150, 20))])
def test_a_block_shares_a_long_run_in_cuda(function, shape):
    backend = hopper_backend()
    matrix, x = matrix_for("triton", dtype=torch.float32), torch.randn(shape, device=device_for("triton"))
    x[7] = torch.nan
    plan = plan_for(function, (matrix, x), "triton", backend=backend)
    with torch.no_grad():
        assert_same(load(plan, function).fast(matrix, x), function(matrix, x))
    built = [each.rendered for each in plan.render(plan.defaults()).values() if each.kernel.is_segmented]
    assert {each.language for each in built} == {"cuda"}
    assert run_source(CudaBackend.cuda_section(backend, built[0].functions))["_cuda"].compile()


def test_another_matrix_runs_the_original():
    matrix, x = matrix_for("cpp"), torch.randn(150, dtype=torch.float64)
    loaded = load(plan_for(step, (matrix, x), "cpp"), step)
    wider = torch.sparse_csr_tensor(matrix.crow_indices(), matrix.col_indices(), matrix.values(), (23, 151))
    with torch.no_grad():
        for other in (matrix_for("cpp", seed=1), matrix.to_dense(), matrix.to_sparse_coo()):
            assert_same(loaded.fast(other, x), step(other, x))
        with pytest.raises(RuntimeError):
            loaded.fast(wider, x)
    assert not loaded.runs


@pytest.mark.parametrize("function", [lambda a, x: a.t() @ x[:23], lambda a, x: x[:23] @ a, lambda a, x: a * 2])
def test_other_uses_of_a_csr_matrix_are_left_to_pytorch(function):
    with pytest.raises(NotCapturable):
        plan_for(function, (matrix_for("cpp"), torch.randn(150).double()), "cpp")


def bags(ids, table, starts):
    return F.embedding_bag(ids[:40], table, starts, mode="mean")


@pytest.mark.parametrize("language", LANGUAGES)
def test_bags_of_uneven_size(language):
    torch.manual_seed(0)
    ids = torch.cat([torch.randint(9, (40,)), torch.full((200,), -1)])  # the rest must never count
    plan = check(bags, ids, torch.randn(9, 5).double(), torch.tensor([0, 3, 3, 36, 39]), language=language)
    assert any(kernel.is_segmented for kernel in plan.kernels.values())


def test_an_id_that_is_out_of_range_raises():
    args = torch.full((40,), 9), torch.randn(9, 5), torch.tensor([0, 3])
    with pytest.raises(IndexError), torch.no_grad():
        load(plan_for(bags, args, "cpp"), bags).fast(*args)


def test_the_tuner_is_told_what_the_indices_hold():
    matrix = matrix_for("cpp")
    plan = plan_for(step, (matrix, torch.randn(150).double()), "cpp")
    for each in (plan, plan.without(["calls"])):
        held = {(b.indices.bound, b.indices.are_starts) for b in each.programs[0].inputs.values() if b.indices}
        assert held == {(150, False), (matrix._nnz(), True)}


def test_it_compiles_for_hopper():
    matrix, device = matrix_for("triton", dtype=torch.float32), device_for("triton")
    operands = [torch.randn(shape, device=device) for shape in (150, (150, 37))]
    plans = [plan_for(lambda a, x: a @ x, (matrix, each), "triton") for each in operands]
    assert_builds([(plan, plan.defaults()) for plan in plans], "sm_90")
