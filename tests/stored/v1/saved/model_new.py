"""Written by kernelwright.

ModelNew(original) takes your module or function, shares its weights and leaves it as it is.

The kernels run only for the shapes, strides, dtypes, device and settings that they were made for. Unless
they were made with gradients, call it under torch.no_grad(). Any other call runs the original code.
"""

# ---- Kernels ---------------------------------------------------------------------------------------------

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import torch
import warnings
from pathlib import Path
from typing import Any


class _Library:
    """C++ source that is compiled for this processor on first use, and then kept in the user's cache."""

    FLAGS = "-std=c++20 -O2 -fopenmp -shared -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math -w"

    def __init__(self, source: str) -> None:
        self.source = source
        self.lock = threading.Lock()
        self.loaded: Any = None
        self.problem = ""

    def ready(self) -> bool:
        if self.loaded is None and not self.problem:
            with self.lock:
                try:
                    self.loaded = self.loaded or self.load()
                except (OSError, RuntimeError) as error:
                    self.problem = str(error)
                    warnings.warn(f"Running plain PyTorch, as the kernels could not be built: {error}", stacklevel=2)
        return self.loaded is not None

    ready._dynamo_marked_constant = True

    def load(self) -> ctypes.CDLL:
        processor = platform.machine()
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as facts:
            processor += next((line for line in facts if line.startswith(("flags", "Features"))), "")
        name = hashlib.sha256((self.source + self.FLAGS + processor).encode()).hexdigest()[:24] + ".so"
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelwright"
        path = Path(os.environ.get("KERNELWRIGHT_CACHE") or cache).absolute() / "cpp" / name
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(dir=path.parent)
        except OSError:
            scratch = tempfile.TemporaryDirectory()
        with scratch as folder:
            self.compile(built := Path(folder) / name)
            library = ctypes.CDLL(str(built))
            with contextlib.suppress(OSError):
                built.replace(path)
        return library

    def compile(self, output: Path) -> None:
        compiler = os.environ.get("CXX") or next(filter(shutil.which, ("g++", "c++", "clang++")), "g++")
        native = "-march=native -mprefer-vector-width=512" if platform.machine() == "x86_64" else "-mcpu=native"
        command = [*shlex.split(compiler), *f"{self.FLAGS} {native}".split(), "-x", "c++", "-", "-o", str(output)]
        result = subprocess.run(command, input=self.source, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(f"{compiler} failed: {result.stderr[:2000]}")

    def function(self, name: str, *types: Any) -> Any:
        def launch(*args: Any) -> None:
            function = getattr(self.loaded, name)
            if function.argtypes is None:
                function.argtypes = types
            if function(*[arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]):
                raise IndexError("index out of range")

        return launch


_TENSOR = ctypes.c_void_p
_library = _Library(r"""
#define INLINE inline __attribute__((always_inline))
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

#define W 8
namespace lanes8 {

template <class T> struct Vector { typedef T type __attribute__((vector_size(W * sizeof(T)))); };
template <class T> using vec = typename Vector<T>::type;
template <class V> using element = decltype(+V{}[0]);
using floats = vec<float>;
using doubles = vec<double>;
using ints = vec<int>;  // also for booleans: -1 is true
using longs = vec<long>;

template <class T> INLINE vec<T> splat(T x) { return x - vec<T>{}; }

const ints lane = {0, 1, 2, 3, 4, 5, 6, 7};

template <class V> INLINE V maximum(V a, V b) { return b != b ? b : a < b ? b : a; }  // passes NaN on
#if (defined(__AVX512F__) && W == 16) || (defined(__AVX2__) && W == 8)
INLINE floats maximum(floats a, floats b) { asm("vmaxps %0, %1, %0" : "+v"(a) : "v"(b)); return (floats)((ints)a | (b != b)); }
#endif

template <class V> INLINE V minimum(V a, V b) { return b != b ? b : b < a ? b : a; }  // passes NaN on
#if (defined(__AVX512F__) && W == 16) || (defined(__AVX2__) && W == 8)
INLINE floats minimum(floats a, floats b) { asm("vminps %0, %1, %0" : "+v"(a) : "v"(b)); return (floats)((ints)a | (b != b)); }
#endif

INLINE floats abs(floats x) { return (floats)((ints)x & 0x7fffffff); }
template <class V> INLINE V abs(V x) { return x <= 0 ? 0 - x : x; }

template <class V> INLINE V fma(V a, V b, V c) { return a * b + c; }
INLINE floats fma(floats a, floats b, floats c) {
#if (defined(__AVX512F__) && W == 16) || (defined(__FMA__) && W == 8)
    asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif defined(__aarch64__) && W == 4
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
#else
    c += a * b;
#endif
    return c;
}

// Lane k takes element First + k * Step of a and b laid end to end.
template <int First, int Step, class V> INLINE V pick(V a, V b) {
#ifdef __clang__
    V out;
    for (int k = 0, at = First; k < W; ++k, at += Step) out[k] = at < W ? a[at] : b[at - W];
    return out;
#else
    return __builtin_shuffle(a, b, __builtin_convertvector(lane * Step + First, decltype(a < b)));
#endif
}

// Lane k takes lane at[k] of x.
template <class V> INLINE V permuted(V x, ints at) {
#ifdef __clang__
    V out;
    for (int k = 0; k < W; ++k) out[k] = x[at[k] & (W - 1)];
    return out;
#else
    return __builtin_shuffle(x, __builtin_convertvector(at, decltype(x < x)));
#endif
}

using Live = unsigned;  // one bit for each lane that may touch memory
constexpr Live every_lane = (1u << W) - 1;
INLINE Live first_lanes(long count) { return count >= W ? every_lane : count <= 0 ? 0 : (1u << count) - 1; }

INLINE ints is_live(Live live) { return ((int)live & (1 << lane)) != 0; }

// Reads every Step-th element. Lanes that are not live read nothing and are zero.
template <long Step = 1, class T> INLINE vec<T> load(const T* from, Live live = every_lane) {
    vec<T> out{};
#if defined(__AVX512F__) && W == 16 && __has_builtin(__builtin_ia32_loadups512_mask)
    if constexpr (Step == 1 && sizeof(T) == 4)
        if (!__builtin_constant_p(live))
            return (vec<T>)__builtin_ia32_loadups512_mask((const float*)from, floats{}, live);
#elif defined(__AVX2__) && W == 8
    if constexpr (Step == 1 && sizeof(T) == 4)
        if (live != every_lane) return (vec<T>)__builtin_ia32_maskloadps256((const floats*)from, is_live(live));
#endif
    if (__builtin_expect(live == every_lane, 1)) {
        if constexpr (Step == 1) return __builtin_memcpy(&out, from, sizeof out), out;
        else if constexpr (Step == -1 && sizeof(T) >= 4) return out = load(from + 1 - W), pick<W - 1, -1>(out, out);
        else if constexpr (Step == 2 && sizeof(T) >= 4) {
            vec<T> upper = load(from + W - 1);  // ends at the last element that is wanted
            return pick<0, 2>(load(from), pick<1, 1>(upper, upper));
        } else if constexpr ((Step == 3 || Step == 4) && sizeof(T) == 4 && W > 4) {
#pragma GCC unroll 4
            for (int part = 0; part < Step; ++part) {
                const int start = part * W - (part == Step - 1) * (Step - 1);
                const ints at = lane * int(Step) - start;
                out = at >= 0 ? permuted(load(from + start), at) : out;
            }
            return out;
        } else {
#pragma GCC unroll 16
            for (int k = 0; k < W; ++k) out[k] = from[k * Step];
            return out;
        }
    }
    T some[W] = {};
    for (; live; live &= live - 1) some[__builtin_ctz(live)] = from[__builtin_ctz(live) * Step];
    return __builtin_memcpy(&out, some, sizeof out), out;
}

template <long Step = 1, class T> INLINE void store(T* to, vec<T> x, Live live = every_lane) {
    if (__builtin_expect(live == every_lane, 1)) {
        if constexpr (Step == 1) return (void)__builtin_memcpy(to, &x, sizeof x);
        else if constexpr (Step == -1 && sizeof(T) >= 4) return store(to + 1 - W, pick<W - 1, -1>(x, x));
    }
#if defined(__AVX512F__) && W == 16 && __has_builtin(__builtin_ia32_storeups512_mask)
    if constexpr (Step == 1 && sizeof(T) == 4) return __builtin_ia32_storeups512_mask((float*)to, (floats)x, live);
#endif
    for (int k = 0; k < W; ++k) if (live >> k & 1) to[k * Step] = x[k];
}

// Joins all lanes into one value.
template <int Half = W / 2, class V> INLINE auto across(V x, auto join) {
    if constexpr (Half) return across<Half / 2>(join(x, pick<Half, 1>(x, x)), join);
    else return +x[0];
}

// Interleaving the two halves of the rows, log2(W) times over, transposes them.
template <class V> INLINE void transpose(V (&rows)[W]) {
#pragma GCC unroll 4
    for (int round = 1; round < W; round *= 2) {
        V next[W];
#pragma GCC unroll 16
        for (int row = 0; row < W; ++row) {
            V a = rows[row / 2], b = rows[row / 2 + W / 2];
#ifdef __clang__
            for (int k = 0; k < W; ++k) next[row][k] = (k % 2 ? b : a)[k / 2 + row % 2 * W / 2];
#else
            next[row] = __builtin_shuffle(a, b, (lane >> 1) + (lane & 1) * W + row % 2 * W / 2);
#endif
        }
#pragma GCC unroll 16
        for (int row = 0; row < W; ++row) rows[row] = next[row];
    }
}

// Calls body<0>() to body<Count - 1>(). With constant indices, an array of sums stays in registers.
template <int Count> INLINE void unrolled(auto body) {
    if constexpr (Count > 0) unrolled<Count - 1>(body), body.template operator()<Count - 1>();
}
#define EACH(name) [&]<int name>() __attribute__((always_inline))

// From vector `first` on, sums = rows x panel, or sums += that. The block of sums stays in registers.
// Only the first Used rows count, if that is given. Each step also fetches Share floats from `ahead`.
template <int Vectors, int Used = 0, int Share = 0, int Given, int Width, int Pitch>
__attribute__((noinline)) void multiply(floats (*sums)[Width], long first, const float* (&rows)[Given], auto step,
                                        const floats (*panel)[Pitch], long depth, bool adds,
                                        const float* ahead = nullptr) {
    constexpr int Rows = Used ? Used : Given;
    constexpr long Chain = 384;  // terms in one running sum, so that it rounds no worse than the libraries'
    long k = 0;
    do {
        const long end = depth - k > Chain + Chain / 8 ? k + Chain : depth;
        floats block[Rows][Vectors];
        unrolled<Rows * Vectors>(EACH(At) { block[At / Vectors][At % Vectors] = floats{}; });
#pragma GCC unroll 4
        for (; k < end; ++k) {
            const long along = step(k);
            if constexpr (W == 16 && !Share) __builtin_prefetch(panel[k + 8]);
            unrolled<(Share + 15) / 16>(EACH(Line) { __builtin_prefetch(ahead + k * Share + 16 * Line, 0, 2); });
            unrolled<Rows>(EACH(Row) {
                const floats left = splat(rows[Row][along]);
                unrolled<Vectors>(EACH(V) { block[Row][V] = fma(left, panel[k][V], block[Row][V]); });
            });
        }
        unrolled<Rows * Vectors>(EACH(At) {
            floats& sum = sums[At / Vectors][first + At % Vectors];
            sum = block[At / Vectors][At % Vectors] + (adds ? sum : floats{});
        });
        adds = true;
    } while (k < depth);
}

// A hash of each tensor's diagonal, wrapped round until it has met every row and every column.
struct Sampled { const unsigned char* start; long size, rows, down, columns, across; };
extern "C" void digest_diagonals(const Sampled* tensors, int count, unsigned long* result) {
    unsigned long total = 0;
#pragma omp parallel reduction(+ : total) if (count > 4)
    for (int which = 0; which < count; ++which) {
        const auto [start, size, rows, down, columns, across] = tensors[which];
        const long length = rows < columns ? columns : rows;
#pragma omp for schedule(dynamic) nowait
        for (long first = 0; first < length; first += 2048) {
            unsigned long hash = first * count + which;
            for (long at = first, row = at % rows, column = at % columns; at < length && at < first + 2048; ++at) {
                const unsigned char* element = start + (row * down + column * across) * size;
                unsigned long bits = 0;
                if (size == 4) bits = *(const unsigned*)element;
                else __builtin_memcpy(&bits, element, size < 8 ? size : 8);
                hash = (hash ^ hash >> 32 ^ bits) * 0x9e3779b97f4a7c15;
                if (++row == rows) row = 0;
                if (++column == columns) column = 0;
            }
            total += hash;
        }
    }
    *result = total;
}

extern "C" int linear_relu_abs_kernel(const float* __restrict x_ptr, const float* __restrict packed_ptr, const float* __restrict linear_bias_ptr, float* __restrict sub_ptr) {
    #pragma omp parallel for schedule(static) collapse(2)
    for (long first_row = 0; first_row < 128; first_row += 132) {
        for (long first_lane = 0; first_lane < 64; first_lane += 32) {
            const long end_row = minimum(first_row + 132, 128L);
            floats sums[6][4];
            for (long start = 0; start < 64; start += 64) {
                const long count = minimum(64 - start, 64L);
                for (long block = first_row; block < end_row; block += 6) {
                    const long end = minimum(block + 6, end_row);
                    const float* rows[6];
                    for (long row = 0; row < 6; ++row) {
                        const long m = minimum(block + row, end_row - 1L);
                        rows[row] = x_ptr + m * 64;
                    }
                    for (long m = block; m < end && start + count == 64; ++m) {
                        for (long n = first_lane; n < first_lane + 32; n += 16) {
                            __builtin_prefetch(sub_ptr + (m * 64 + n), 0, 2);
                        }
                    }
                    for (long q = 0, column = first_lane; q < 2 && column < 64; ++q, column += 16) {
                        const float* weights = packed_ptr + (column / 16 * 1024 + start * 16 + column % 16);
                        const float* ahead = weights + (start + count < 64 ? count * 16 : 2048 - start * 16) + (block - first_row) / 6 * count * 1;
                        if (end - block <= 2) multiply<2, 2, 1>(sums, q * 2, rows, [&](long at) { return (start + at); }, (const floats (*)[2])weights, count, start, ahead);
                        else multiply<2, 6, 1>(sums, q * 2, rows, [&](long at) { return (start + at); }, (const floats (*)[2])weights, count, start, ahead);
                    }
                    if (start + count == 64) {
                        // Write sub.
                        for (long m = block; m < end; ++m) {
                            for (long v = 0, n = first_lane; v < 4; ++v, n += 8) {
                                floats total = sums[m - block][v];
                                const floats linear_bias = load(linear_bias_ptr + n);
                                const floats total_2 = total + linear_bias;
                                const floats larger = maximum(total_2 * 2.0f - 1.0f, splat<float>(0.0f));
                                const floats total_3 = larger + abs(total_2) * 0.5f;
                                const floats smaller = minimum(maximum(total_3, splat<float>(-1.0f)), splat<float>(1.0f));
                                const floats difference = (total_3 * total_3 + 1.0f) / (smaller + 3.0f) - total_3;
                                store(sub_ptr + (m * 64 + n), difference);
                            }
                        }
                    }
                }
            }
        }
    }
    return 0;
}

extern "C" int pack_kernel(const float* __restrict linear_weight_ptr, float* __restrict pack_ptr) {
    for (long i0 = 0; i0 < 4; i0 += 1) {
        for (long first = 0; first < 16; first += 8) {
            for (long i1 = 0; i1 < 64; i1 += 8) {
                floats square[8];
                for (long i2 = first; i2 < minimum(first + 8, long(16)); ++i2) {
                    const floats linear_weight = load(linear_weight_ptr + (i0 * 1024 + i2 * 64 + i1));
                    square[i2 - first] = linear_weight;
                }
                transpose(square);
                const long corner = i1;
                const Live live = first_lanes(16 - first);
                #pragma GCC unroll 16
                for (long turn = 0; turn < 8; ++turn) {
                    const long i1 = corner + turn, i2 = first;
                    store(pack_ptr + (i0 * 1024 + i1 * 16 + i2), square[turn], live);
                }
            }
        }
    }
    return 0;
}

}
#undef W
""")
linear_relu_abs_kernel = _library.function("linear_relu_abs_kernel", _TENSOR, _TENSOR, _TENSOR, _TENSOR)
pack_kernel = _library.function("pack_kernel", _TENSOR, _TENSOR)


# ---- Guards and helpers ----------------------------------------------------------------------------------

import contextlib
import copy
import ctypes
import functools
import operator
import threading
import torch
import weakref
from typing import Any


def _modules(*rows: Any) -> list[Any]:
    """Readies a table for `_unchanged`, so that one call reads all of a module's settings."""
    table: list[Any] = []
    for key, kind, children, hooks, settings in rows:
        parent, _, name = key.rpartition(".") if table else ("", "", "")
        read = operator.itemgetter(*settings) if settings else None
        table.append((key, parent, name, kind, children, hooks, read, read and read(settings), settings))
    return table


def _unchanged(module: Any, table: list[Any], state: dict[str, Any]) -> bool:
    """Whether a module and those in it are set up as when the kernels were made. Fills `state` with their dicts."""
    is_traced = torch.compiler.is_compiling()
    for key, parent, name, kind, children, hooks, read, values, settings in table:
        if parent:
            module = state[parent]["_modules"][name]
        own = state[key] = module.__dict__
        if is_traced and any(getattr(module, each) != value for each, value in settings.items()):
            return False
        if len(own["_modules"]) != children or (not is_traced and read and read(own) != values):
            return False
        if kind:
            if type(module).__name__ != kind:
                return False
            is_hooked = hooks or own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own
            if is_hooked and len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"]) + ("forward" in own) != hooks:
                return False
    every_module = torch.nn.modules.module
    return not kind or not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


_PLAIN = (torch.Tensor, torch.nn.Parameter, "Tensor", "Parameter", "Buffer")  # by name, under torch.compile


def _fit(tensors: tuple[Any, ...], rows: Any) -> bool:
    """Whether all are plain tensors as described, on one GPU at most, and need a gradient only if they get one.

    A row has a shape, strides, a dtype, whether the tensor is on a GPU, and whether it gets a gradient.
    """
    gradients, gpus, is_traced = torch.is_grad_enabled(), set(), torch.compiler.is_compiling()
    for tensor, (shape, strides, dtype, on_gpu, is_trained) in zip(tensors, rows, strict=True):
        if (type(tensor).__name__ if is_traced else type(tensor)) not in _PLAIN:
            return False
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device.type != ("cuda" if on_gpu else "cpu"):
            return False
        if (gradients and tensor.requires_grad and not is_trained) or tensor.layout != torch.strided:
            return False
        actual = tensor.stride()
        if actual != strides and any(n > 1 and a != b for n, a, b in zip(shape, actual, strides, strict=True)):
            return False
        if not is_traced and tensor.is_neg():
            return False
        if on_gpu:
            gpus.add(tensor.device.index)
    return len(gpus) <= 1


class _Specs:
    """`_fit` for tensors of fixed sizes, which is quicker when they are like the last."""

    def __init__(self, *rows: Any) -> None:
        self.rows = rows
        self.like_last: list[Any] = [None, None]  # without and with gradients

    def fit(self, tensors: tuple[Any, ...]) -> bool:
        if torch.compiler.is_compiling():
            return _fit(tensors, self.rows)
        gradients = torch.is_grad_enabled()
        if (like_last := self.like_last[gradients]) and like_last(*tensors):
            return True
        if not _fit(tensors, self.rows):
            return False
        with contextlib.suppress(AttributeError, TypeError):  # PyTorch's compiled comparison is much quicker
            guards = torch._C._dynamo.guards.TensorGuards
            self.like_last[gradients] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return True


def _plain_call(device_type: str, autocast: Any = None) -> bool:
    """Whether no tracer or transform is waiting to see the ops, and autocast is as it was. torch.compile may be."""
    if (torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None) != autocast:
        return False
    if torch.compiler.is_compiling():
        return torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return not is_transformed and not torch._C._get_tracing_state()


def _twin(module: Any) -> Any:
    """A shallow copy, which PyTorch refuses for a module with parametrizations."""
    if not torch.nn.utils.parametrize.is_parametrized(module):
        return copy.copy(module)
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def _install(root: Any, path: str, mixin: type, share: bool) -> None:
    """Gives the submodule at `path` the mixin's forward. With `share`, the modules on the way are copied first.

    It keeps the signature, which libraries read to choose what to pass.
    """
    module = root
    for name in filter(None, path.split(".")):
        if share:
            vars(module)["_modules"] = {**module._modules, name: _twin(module._modules[name])}
        module = module._modules[name]
    kind = type(module)
    if not hasattr(mixin.forward, "__wrapped__"):
        functools.update_wrapper(mixin.forward, kind.forward)
    module.__class__ = type(kind.__name__, (mixin, kind), {"__module__": kind.__module__})


class _Packed:
    """What `pack` makes of some weights, kept until one of them changes or is freed."""

    def __init__(self, pack: Any, library: Any) -> None:
        self.pack, self.library = pack, library
        self.lock = threading.Lock()
        self.kept: dict[tuple[int, ...], Any] = {}

    def __call__(self, *weights: Any) -> Any:
        if any(map(torch.Tensor.is_inference, weights)):  # these have no version
            return self.pack(*weights)
        storages = [each.untyped_storage() for each in weights]
        key = tuple(map(id, storages))
        state = [(id(each), each.data_ptr(), each._version) for each in weights]
        if (packed := self.find(key, state)) is None:
            with self.lock:
                if (packed := self.find(key, state)) is None:
                    self.kept.pop(key, None)
                    table = self.table(weights)
                    digest, packed = self.digest(table), self.pack(*weights)
                    watchers = [weakref.ref(each, lambda _: self.kept.pop(key, None)) for each in storages]
                    self.kept[key] = (state, table, digest, packed, watchers)
        return packed

    def find(self, key: tuple[int, ...], state: list[Any]) -> Any:
        known = self.kept.get(key)
        return known[3] if known and known[0] == state and known[2] == self.digest(known[1]) else None

    @staticmethod
    def table(weights: Any) -> Any:
        """For each: its address, its item size, and the length and stride of its first two wide dimensions."""
        numbers = []
        for each in weights:
            wide = [number for pair in zip(each.shape, each.stride(), strict=True) if pair[0] > 1 for number in pair]
            numbers += [each.data_ptr(), each.element_size(), *[*wide, 1, 0, 1, 0][:4]] * bool(each.numel())
        return (ctypes.c_long * len(numbers))(*numbers)

    def digest(self, table: Any) -> int:
        """Of one element in each row and column. A change through `.data` or NumPy leaves the version as it was."""
        result = ctypes.c_ulong()
        self.library.loaded.digest_diagonals(table, len(table) // 6, ctypes.byref(result))
        return result.value


class _Opaque:
    """The kernels as one op, which torch.compile calls without looking inside."""

    def __init__(self, run: Any, forms: Any, tensors: int) -> None:
        self.run, self.forms, self.tensors = run, forms, tensors
        self.library = torch.library.Library(f"kernelwright_{id(self):x}", "FRAGMENT")
        self.library.define("run(Tensor[] tensors, SymInt[] sizes) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
        self.library.impl("run", self.real, "CompositeExplicitAutograd")
        self.library.impl("run", self.empty, "Meta")
        self.op = getattr(torch.ops, self.library.ns).run.default

    def __call__(self, operands: Any) -> Any:
        return self.op(list(operands[: self.tensors]), list(operands[self.tensors :]))

    def empty(self, tensors: Any, sizes: Any) -> Any:
        return [tensors[0].new_empty_strided(*form[:2], dtype=form[2]) for form in self.forms(*sizes)]

    def real(self, tensors: Any, sizes: Any) -> Any:
        """Each result must have its own memory, laid out as promised."""
        results, seen = [], set()
        for result, (shape, strides, _) in zip(self.run(*tensors, *sizes), self.forms(*sizes), strict=True):
            is_own = not result.storage_offset() and result.data_ptr() not in seen and result.stride() == strides
            seen.add(result.data_ptr())
            results.append(result if is_own else result.new_empty_strided(shape, strides).copy_(result))
        return results


# ---- Forward ---------------------------------------------------------------------------------------------

def _pack(linear_weight,):
    device = "cpu"
    pack = torch.empty((1, 4, 64, 16), dtype=torch.float32, device=device)
    pack_kernel(linear_weight, pack)
    return pack,


_packed = _Packed(_pack, _library)


def _run(x, linear_weight, linear_bias):
    device = "cpu"
    (packed,) = _packed(linear_weight,)
    sub = torch.empty((128, 64), dtype=torch.float32, device=device)
    linear_relu_abs_kernel(x, packed, linear_bias, sub)
    return sub,


_opaque = _Opaque(
    _run,
    lambda : (((128, 64), (64, 1), torch.float32),),
    3,
)


# Place, class, numbers of children and of hooks, and the settings that forward reads.
_MODULES = _modules(
    ('model', '', 1, 0, {}),
    ('model.linear', 'Linear', 0, 0, {}),
)
_SPECS = _Specs(
    ((128, 64), (64, 1), torch.float32, False, False),
    ((64, 64), (64, 1), torch.float32, False, False),
    ((64,), (1,), torch.float32, False, False),
)


def _operands(model, original, args, kwargs):
    """What the kernels read, if they were made for this very call; else None."""
    state = {}
    try:
        if not (
            _plain_call("cpu")
            and len(args) == 1
            and not kwargs
            and _unchanged(model, _MODULES, state)
        ):
            return None
        tensors = (
            args[0],
            state['model.linear']['_parameters']['weight'],
            state['model.linear']['_parameters']['bias'],
        )
        if _SPECS.fit(tensors) and _library.ready():
            return tensors
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        pass
    return None


class _Fast1:
    def forward(model, *args, **kwargs):
        original = super().forward
        operands = _operands(model, original, args, kwargs)
        if operands is not None:
            results = _opaque(operands) if torch.compiler.is_compiling() else _run(*operands)
            return results[0]
        return original(*args, **kwargs)


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
            self.owner = owner

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class ModelNew(torch.nn.Module):
    def __new__(cls, original):
        original = original if isinstance(original, torch.nn.Module) else _Function(original)
        model = object.__new__(type(original))
        model.__dict__ = vars(original)
        _install(model, '', _Fast1, share=True)
        return model
