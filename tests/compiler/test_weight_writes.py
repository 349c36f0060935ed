"""No write to a packed weight is missed, by whatever route, and unwritten pages are not read again."""

import ctypes
import io
import os
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from compiling import load, plan_for
from torch import nn

from kernelwright.compiler.codegen.loader import run_source

ROWS, COLUMNS = 200, 301
BYTES = 4 * ROWS * COLUMNS
TICK_S = 0.02
"""More than a step of the clock that stamps files."""
PLACES = [0, 1, 31_007, ROWS * COLUMNS - 1]
"""In the first page, a whole one and the last."""


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def source():
    layer = nn.Linear(COLUMNS, ROWS)
    return load(plan_for(layer, (torch.randn(9, COLUMNS),), "cpp"), layer).source


def result(source, layer, file=None):
    """`check` compares a call with the layer's. `packings` counts packings, and `read` the last call's bytes."""
    names, x = run_source(source), torch.randn(9, COLUMNS)
    made = types.SimpleNamespace(packings=0, read=0, tracker=names["_WriteTracker"], fast=names["ModelNew"](layer))
    made.tracker.SETTLED_S = made.tracker.shared().SETTLED_S = TICK_S  # another result may have made that
    pack, read = names["_packed"].pack, names["_Checksum"].read

    def counted_pack(*weights):
        made.packings += 1
        return pack(*weights)

    def counted_read(self, table):
        made.read += sum(table[1::2]) - sum(table[::2])
        return read(self, table)

    def check():
        made.read = 0
        if file and file.exists():
            time.sleep(max(0, file.stat().st_ctime + 1.5 * TICK_S - time.time()))
        torch.testing.assert_close(made.fast(x), layer(x), rtol=1e-4, atol=1e-3)

    names["_packed"].pack, names["_Checksum"].read, made.check = counted_pack, counted_read, check
    return made


def layer_on(flat):
    layer = nn.Linear(COLUMNS, ROWS)
    layer.weight = nn.Parameter(flat.view(ROWS, COLUMNS), requires_grad=False)
    return layer


def setting(view):
    return lambda at: view.__setitem__(at, 100.0 + at)


def in_file(flat, path):
    flat.numpy().tofile(path)
    return str(path)


def by_data(flat, path):
    return flat, lambda at: setting(flat.data)(at)


def by_later_numpy_view(flat, path):
    return flat, lambda at: setting(flat.numpy())(at)


def by_earlier_numpy_view(flat, path):
    return flat, setting(flat.numpy())


def by_owning_array(flat, path):
    return torch.from_numpy(array := flat.numpy().copy()), setting(array)


def by_dlpack(flat, path):
    return flat, setting(torch.from_dlpack(flat))


def by_address(flat, path):
    return flat, setting((ctypes.c_float * len(flat)).from_address(flat.data_ptr()))


def by_system_call(flat, path):
    def write(at):
        with open(in_file(torch.tensor([100.0]), path), "rb", buffering=0) as file:
            file.readinto(flat.numpy()[at : at + 1])

    return flat, write


def by_inference_mode(flat, path):
    with torch.inference_mode():
        flat = flat.clone()
    return flat, torch.inference_mode()(setting(flat))


def by_file_behind_a_private_mapping(flat, path):
    def write(at):
        with open(path, "r+b") as file:
            os.pwrite(file.fileno(), numpy.float32(100).tobytes(), 4 * at)

    return torch.from_file(in_file(flat, path), shared=False, size=len(flat)), write


def by_earlier_mapping_of_the_file(flat, path, shared=False):
    other = numpy.memmap(in_file(flat, path), numpy.float32, "r+")
    other *= 2  # its pages are dirty from now on
    return torch.from_file(str(path), shared=shared, size=len(flat)), setting(other)


def by_second_shared_mapping(flat, path):
    return by_earlier_mapping_of_the_file(flat, path, shared=True)


def by_private_mapping_itself(flat, path):
    flat = torch.from_file(in_file(flat, path), shared=False, size=len(flat))
    return flat, setting(flat.data)


def by_another_process(flat, path):
    descriptor = flat.share_memory_().untyped_storage()._get_shared_fd()
    code = f"import mmap, sys; memoryview(mmap.mmap({descriptor}, 0)).cast('f')[int(sys.argv[1])] = 100"
    return flat, lambda at: subprocess.run([sys.executable, "-Sc", code, str(at)], pass_fds=[descriptor], check=True)


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("route", [each for name, each in dict(globals()).items() if name.startswith("by_")])
def test_one_changed_element_is_seen(source, route, tracked, tmp_path, monkeypatch):
    flat, write = route(torch.randn(ROWS * COLUMNS), tmp_path / "weights")
    ours = result(source, layer_on(flat), tmp_path / "weights")
    if not tracked:  # as on an older kernel
        monkeypatch.setattr(ours.tracker.shared(), "pagemap", -1)
    ours.check()
    for packings, at in enumerate(PLACES, 2):
        write(at)
        assert flat[at] >= 100
        ours.check()
        ours.check()
        assert ours.packings == packings


@pytest.mark.parametrize(
    "edit", [lambda w: w.neg_(), lambda w: w.copy_(w.flip(0)), lambda w: w.copy_(w.view(-1).roll(1024).view_as(w))]
)
def test_edits_that_keep_sums_are_seen(source, edit):
    ours = result(source, layer := nn.Linear(COLUMNS, ROWS))
    ours.check()
    edit(layer.weight.data)
    ours.check()


@pytest.mark.parametrize("route", [by_data, by_inference_mode, by_file_behind_a_private_mapping])
def test_unwritten_pages_are_not_read(source, route, tmp_path):
    flat, write = route(torch.randn(ROWS * COLUMNS), tmp_path / "weights")
    ours = result(source, layer_on(flat), tmp_path / "weights")
    system = subprocess.run(["stat", "-fc%t", tmp_path], capture_output=True, text=True, check=True).stdout
    if ours.tracker.shared().pagemap < 0 or int(system, 16) not in ours.tracker.FILE_SYSTEMS:
        pytest.skip("this kernel or file system cannot track writes")
    for at in PLACES[2:]:
        ours.check()
        assert ours.read >= BYTES
        ours.check()
        assert ours.read < BYTES / 10
        write(at - 5000)


def test_two_results_do_not_hide_a_write_from_each_other(source):
    layer = nn.Linear(COLUMNS, ROWS)
    results = [result(source, layer) for _ in range(2)]
    for step in range(3):
        for each in results * 2:
            each.check()
        layer.weight.data[100, step] = 100
    assert [each.packings for each in results] == [3, 3]
    assert results[0].read == results[1].read


def test_a_forked_child_sees_its_own_writes(source):
    ours, threads = result(source, layer := nn.Linear(COLUMNS, ROWS)), torch.get_num_threads()
    ours.check()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        if not (child := os.fork()):
            try:
                layer.weight.data[100, 7] = 100
                ours.check()
                os._exit(0)
            finally:
                os._exit(1)
    finally:
        torch.set_num_threads(threads)
    assert os.waitpid(child, 0)[1] == 0
    ours.check()
    assert ours.packings == 1


def test_weights_stay_usable_as_they_were(source):
    ours = result(source, layer := nn.Linear(COLUMNS, ROWS))
    address = layer.weight.data_ptr()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(lambda _: ours.check()), range(8)))
    assert (layer.weight.data_ptr(), ours.packings) == (address, 1)
    torch.save(layer.state_dict(), saved := io.BytesIO())
    layer.weight.untyped_storage().resize_(2 * BYTES)
    layer.share_memory().weight.data[100, 7] = 100
    ours.check()
    layer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    ours.check()
    assert layer.weight[100, 7] < 1
