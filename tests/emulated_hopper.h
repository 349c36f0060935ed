// Stands in for hopper.h, so that g++ can run the CUDA kernels: a fibre for each thread, and tensor cores in software.
#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <ucontext.h>
#include <vector>
using namespace std;
#define INLINE static inline
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __forceinline__
#define __grid_constant__
struct alignas(16) Unit { unsigned words[4]; };
struct float2 { float x, y; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim;
struct Barrier { int count, pending, bytes, phase; };
// The blocks of a cluster run together, each with its own state.
static struct { vector<Unit> memory; unsigned arrivals[48]; float exchanged[1024]; int running; map<unsigned, Barrier> barriers; } blocks[8];
static unsigned fibre, cluster_arrivals, cluster_goals[8192];
#define memory blocks[fibre / blockDim.x].memory
#define arrivals blocks[fibre / blockDim.x].arrivals
#define exchanged blocks[fibre / blockDim.x].exchanged
static vector<ucontext_t> fibres;
static ucontext_t scheduler;

INLINE void barrier(int number, unsigned threads) {
    const unsigned goal = (arrivals[number]++ / threads + 1) * threads;
    while (arrivals[number] < goal) swapcontext(&fibres[fibre], &scheduler);
}
INLINE void reach_cluster() { cluster_goals[fibre] = (cluster_arrivals++ / fibres.size() + 1) * fibres.size(); }
INLINE void await_cluster() {
    while (cluster_arrivals < cluster_goals[fibre]) swapcontext(&fibres[fibre], &scheduler);
}
INLINE void __syncthreads() { barrier(0, blockDim.x); }
INLINE void meet(int warpgroup) { barrier(warpgroup + 1, 128); }
INLINE float gathered(int number, int first, int count, float own, auto pick) {
    exchanged[threadIdx.x] = own, barrier(number, count);
    const float found = pick(exchanged + first, exchanged + first + count);
    return barrier(number, count), found;
}
INLINE float in_warp(float own, auto pick) { return gathered(16 + threadIdx.x / 32, threadIdx.x & -32, 32, own, pick); }
INLINE float has_one(float* first, float* end) { return find(first, end, 1) != end; }
INLINE bool __any_sync(unsigned, bool own) { return in_warp(own, has_one); }
INLINE bool __syncthreads_or(bool own) { return gathered(0, 0, blockDim.x, own, has_one); }
INLINE float __shfl_xor_sync(unsigned, float own, int gap) {
    return in_warp(own, [&](float* lanes, float*) { return lanes[threadIdx.x % 32 ^ gap]; });
}
INLINE float __shfl_up_sync(unsigned, float own, unsigned gap) {
    return in_warp(own, [&](float* lanes, float*) { return threadIdx.x % 32 < gap ? own : lanes[threadIdx.x % 32 - gap]; });
}
INLINE Unit* shared_memory() { return memory.data(); }
template <int Bytes> INLINE void copy_ahead(void* target, const void* source) {
    static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
    assert((size_t(target) | size_t(source)) % Bytes == 0 && (char*)target + Bytes <= (char*)&*memory.end());
    memcpy(target, source, Bytes);
}
INLINE void await_copies() {}
INLINE void let_next_start() {}
INLINE void await_previous() {}
INLINE void prefetch(const void*) {}
INLINE auto read_once(const auto* place) { return *place; }
#define __expf expf
INLINE int warpgroup_index() { return threadIdx.x / 128; }
INLINE unsigned unit_number(const Unit* unit) { return unit - memory.data(); }
INLINE void publish() {}
INLINE void start_products() {}
INLINE void await_earlier_products() { barrier(16 + threadIdx.x / 32, 32); }
INLINE void finish_products(float*) { await_earlier_products(); }
template <int> INLINE void give_registers() {}
template <int> INLINE void take_registers() {}
INLINE float __int_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
INLINE int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
INLINE float __frcp_rn(float x) { return 1 / x; }
INLINE float __fdiv_rn(float a, float b) { return a / b; }
INLINE float quick_exp2(float x) { return exp2f(x); }
INLINE float quick_reciprocal(float x) { return 1 / x; }
INLINE float rsqrt(float x) { return 1 / sqrt(x); }
INLINE float round_tf32(float x) { return x != x ? x : __int_as_float((__float_as_int(x) + 0x1000) & -0x2000); }
INLINE float from_float16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
INLINE unsigned one_float16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
INLINE unsigned two_float16(float a, float b) { return one_float16(a) | one_float16(b) << 16; }
INLINE unsigned widen_e4m3(unsigned short pair) {
    auto one = [](unsigned x) { return (x & 127) == 127 ? NAN : from_float16((x & 127) << 7 | (x & 128) << 8) * 256; };
    return two_float16(one(pair & 255), one(pair >> 8));
}
INLINE int to_e4m3(float x) {
    if (x != x) return 127;
    float size = __builtin_fminf(__builtin_fabsf(x), 448);
    int power = size < 0x1p-6f ? -6 : __builtin_ilogbf(size);
    return int(__builtin_rintf(__builtin_ldexpf(size, 3 - power))) + 8 * (power + 6) | (__float_as_int(x) < 0) << 7;
}
INLINE unsigned one_bfloat16(float x) { return x != x ? 0x7fff : (unsigned(__float_as_int(x)) + 0x8000) >> 16; }
INLINE unsigned two_bfloat16(float a, float b) { return one_bfloat16(a) | one_bfloat16(b) << 16; }

INLINE unsigned swizzle(unsigned byte) { return byte ^ (byte >> 7 & 7) << 4; }
// Of an operand's eight words along the depth. A descriptor has its start, a leading offset and a stride, in units.
INLINE unsigned word_at(unsigned long descriptor, int row, int word, bool is_transposed) {
    auto field = [&](int bit) { return descriptor >> bit & 0x3fff; };
    auto half = [&](unsigned byte) { return memory.at(swizzle(byte) / 16).words[byte % 16 / 4] >> byte % 4 * 8 & 0xffff; };
    auto term = [&](int k) {
        if (!is_transposed) return half(16 * (field(0) + row / 8 * field(32)) + row % 8 * 128 + 2 * k);
        return half(16 * (field(0) + row / 64 * field(16) + k / 8 * field(32)) + k % 8 * 128 + row % 64 * 2);
    };
    if (descriptor >> 62) return term(2 * word) | term(2 * word + 1) << 16;
    return memory.at(field(0) + word / 4 * field(16) + row / 8 * field(32) + row % 8).words[word % 4];
}
template <int A, int B, int Count> INLINE void multiply(float (&sums)[Count], unsigned long a, unsigned long b, int adds, auto dot) {
    const int thread = threadIdx.x % 128;
    for (int at = 0; at < Count; ++at) {
        const int row = thread / 32 * 16 + thread % 32 / 4 + at % 4 / 2 * 8, column = at / 4 * 8 + thread % 4 * 2 + at % 2;
        sums[at] = adds ? sums[at] : 0;
        for (int word = 0; word < 8; ++word) sums[at] += dot(word_at(a, row, word, A), word_at(b, column, word, B));
    }
}
#define MULTIPLY(kind, terms) \
    template <int A = 0, int B = 0> INLINE void multiply_##kind(auto& sums, unsigned long a, unsigned long b, int adds) { \
        multiply<A, B>(sums, a, b, adds, [](unsigned x, unsigned y) { return terms; }); \
    }
MULTIPLY(tf32, __int_as_float(x & -0x2000) * __int_as_float(y & -0x2000))
INLINE float from_e4m3_byte(unsigned x) { return from_float16(widen_e4m3(x & 255)); }
INLINE float from_e5m2_byte(unsigned x) { return from_float16((x & 255) << 8); }
#define TERM(a, b, shift) from_##a##_byte(x >> shift) * from_##b##_byte(y >> shift)
#define MULTIPLY_FP8(a, b) MULTIPLY(a##_##b, TERM(a, b, 0) + TERM(a, b, 8) + TERM(a, b, 16) + TERM(a, b, 24))
MULTIPLY_FP8(e4m3, e4m3) MULTIPLY_FP8(e4m3, e5m2) MULTIPLY_FP8(e5m2, e4m3)
MULTIPLY(f16, from_float16(x) * from_float16(y) + from_float16(x >> 16) * from_float16(y >> 16))
MULTIPLY(bf16, __int_as_float(x << 16) * __int_as_float(y << 16) + __int_as_float(x & -0x10000) * __int_as_float(y & -0x10000))

template <int Count> struct alignas(4 * Count) Words { unsigned at[Count]; };
INLINE unsigned with_bits(unsigned base, unsigned word, unsigned mask) { return base | word & mask; }
INLINE auto streamed(const auto* place) { return *place; }
INLINE unsigned __byte_perm(unsigned long low, unsigned long high, int picks) {
    unsigned word = 0;
    for (int at = 0; at < 4; ++at) word |= ((high << 32 | low) >> 8 * (picks >> 4 * at & 7) & 255) << 8 * at;
    return word;
}
#define PAIRS(kind, widen) \
    INLINE unsigned scale_##kind(unsigned a, unsigned b, unsigned c = 0) { \
        auto at = [&](int bit) { auto f = widen; return fmaf(f(a >> bit), f(b >> bit), f(c >> bit)); }; \
        return two_##kind(at(0), at(16)); \
    } \
    INLINE unsigned sum_##kind(unsigned a, unsigned b) { return scale_##kind(a, two_##kind(1, 1), b); }
PAIRS(float16, from_float16)
PAIRS(bfloat16, [](unsigned x) { return __int_as_float(x << 16); })
static unsigned fragments[1024][6];
INLINE void add_in_warp(float (&sums)[4], Words<4> a, unsigned b, unsigned c, auto widen) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const auto lanes = fragments + 32 * warp;
    memcpy(lanes[lane], a.at, 16), lanes[lane][4] = b, lanes[lane][5] = c;
    barrier(16 + warp, 32);
    for (int at = 0; at < 4; ++at)
        for (int k = 0; k < 16; ++k) {
            const unsigned x = lanes[lane / 4 * 4 + k % 8 / 2][at / 2 + k / 8 * 2];
            const unsigned y = lanes[(lane % 4 * 2 + at % 2) * 4 + k % 8 / 2][4 + k / 8];
            sums[at] += widen(x >> k % 2 * 16) * widen(y >> k % 2 * 16);
        }
    barrier(16 + warp, 32);
}
INLINE void add_float16(auto& sums, Words<4> a, auto... rest) { add_in_warp(sums, a, rest..., from_float16); }
INLINE void add_bfloat16(auto& sums, Words<4> a, auto... rest) { add_in_warp(sums, a, rest..., [](unsigned x) { return __int_as_float(x << 16); }); }

#undef memory
INLINE float in_block(const float* place, int block) {
    assert(blocks[block].running && "that block has ended");
    return ((const float*)blocks[block].memory.data())[place - (const float*)shared_memory()];
}

INLINE void count_down(unsigned place, int block, int arrived, int bytes) {
    assert(blocks[block].running && "that block has ended");
    Barrier& at = blocks[block].barriers.at(place);
    at.pending -= arrived, at.bytes += bytes;
    assert(at.pending >= 0);
    if (!at.pending && !at.bytes) at.pending = at.count, at.phase ^= 1;
}
INLINE void start_barrier(unsigned place, int count) { blocks[fibre / blockDim.x].barriers[place] = {count, count}; }
INLINE void publish_barriers() {}
INLINE void arrive_in_block(unsigned place, int block) { count_down(place, block, 1, 0); }
INLINE void arrive(unsigned place) { arrive_in_block(place, fibre / blockDim.x); }
INLINE void expect_bytes(unsigned place, int bytes) { count_down(place, fibre / blockDim.x, 1, bytes); }
INLINE void send_to_block(float* place, float value, unsigned barrier, int block) {
    ((float*)blocks[block].memory.data())[place - (float*)shared_memory()] = value, count_down(barrier, block, 0, -4);
}
INLINE void await_phase(unsigned place, int parity) {
    while (blocks[fibre / blockDim.x].barriers.at(place).phase == parity) swapcontext(&fibres[fibre], &scheduler);
}
struct TensorMap { const char* start; vector<long> shape, strides, box, im2col; int itemsize; };
INLINE void copy_box(int sharers, unsigned place, const TensorMap& map, unsigned barrier, vector<long> corner) {
    long count = 1;
    for (long side : map.box) count *= side, assert(side <= 256);
    for (int dim = 1; dim < map.box.size(); ++dim) assert(map.strides[dim] * map.itemsize % 16 == 0);
    assert(place % 128 == 0 && size_t(map.start) % 16 == 0 && map.box[0] * map.itemsize == 128);
    for (int other = 0; other < sharers; ++other) {
        const int block = sharers > 1 ? other : fibre / blockDim.x;
        for (long at = 0; at < count; ++at) {
            long offset = 0, rest = at, is_inside = true;
            for (int dim = 0; dim < map.box.size(); rest /= map.box[dim++]) {
                const long index = corner[dim] + rest % map.box[dim];
                offset += index * map.strides[dim], is_inside &= 0 <= index && index < map.shape[dim];
            }
            const unsigned byte = swizzle(place + map.itemsize * at);
            char* const target = (char*)&blocks[block].memory.at(byte / 16) + byte % 16;
            if (map.itemsize == 4) *(float*)target = is_inside ? round_tf32(((const float*)map.start)[offset]) : 0;
            else *(unsigned short*)target = is_inside ? ((const unsigned short*)map.start)[offset] : 0;
        }
        count_down(barrier, block, 0, -map.itemsize * count);
    }
}
INLINE void load_pixels(unsigned place, const TensorMap& map, unsigned barrier, int c, int w, int h, int n, int right, int down) {
    TensorMap pixel = map;
    pixel.box = {map.box[0], 1, 1, 1};
    for (int at = 0; at < map.box[1]; ++at) {
        copy_box(1, place + 128 * at, pixel, barrier, {c, w + right, h + down, n});
        if ((w += map.im2col[4]) < map.shape[1] + map.im2col[2]) continue;
        w = map.im2col[0];
        if ((h += map.im2col[5]) >= map.shape[2] + map.im2col[3]) h = map.im2col[1], ++n;
    }
}
template <int Blocks> INLINE void load_box(unsigned place, const TensorMap& map, unsigned barrier, int x, int y, int z) {
    copy_box(Blocks, place, map, barrier, {x, y, z});
}
template <int Blocks> INLINE void load_permuted_box(unsigned place, const TensorMap& map, unsigned barrier, int x, int y) {
    copy_box(Blocks, place, map, barrier, {x, 0, 0, 0, y});
}
#define memory blocks[fibre / blockDim.x].memory

static function<void()> body;
static vector<char> finished;
INLINE void launch(int count, int threads, int shared_bytes, int cluster, function<void()> kernel) {
    const int together = cluster * threads;
    vector<char> stacks(long(together) << 15);
    body = kernel, blockDim.x = threads;
    for (int first = 0; first < count; first += cluster) {
        fibres.assign(together, {}), finished.assign(together, 0), cluster_arrivals = 0;
        for (fibre = 0; fibre < together; ++fibre) {
            if (fibre % threads == 0) {
                memory.assign(shared_bytes / 16, Unit{{~0u, ~0u, ~0u, ~0u}});
                memset(arrivals, 0, sizeof arrivals), blocks[fibre / threads].running = threads;
            }
            getcontext(&fibres[fibre]);
            fibres[fibre].uc_stack = {&stacks[long(fibre) << 15], 0, 1 << 15}, fibres[fibre].uc_link = &scheduler;
            makecontext(&fibres[fibre], +[] { body(), finished[fibre] = 1, --blocks[fibre / blockDim.x].running; }, 0);
        }
        for (int running = 1; running--;)
            for (fibre = 0; fibre < together; ++fibre) {
                blockIdx.x = first + fibre / threads, threadIdx.x = fibre % threads;
                if (!finished[fibre]) swapcontext(&scheduler, &fibres[fibre]), running = 1;
            }
    }
}
#undef memory
#undef arrivals
#undef exchanged
