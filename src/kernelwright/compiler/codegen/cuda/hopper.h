// What only the GPU can say. Each paragraph is copied only into files that use one of its names.

/// INLINE Unit INFINITY NAN
#define INLINE __device__ __forceinline__
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
struct alignas(16) Unit { unsigned words[4]; };

/// Words
template <int Count> struct alignas(4 * Count) Words { unsigned at[Count]; };

/// shared_memory
INLINE Unit* shared_memory() {
    extern __shared__ __align__(128) Unit memory[];
    return memory;
}

/// warpgroup_index
// The shuffle tells the compiler that a whole warp has the same one.
INLINE int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

/// meet
INLINE void meet(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory"); }

/// publish
// Lets the tensor cores see what this thread has stored in shared memory.
INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// unit_number
INLINE unsigned unit_number(const Unit* unit) { return __cvta_generic_to_shared(unit) / 16; }

/// start_products finish_products
INLINE void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
template <int Count> INLINE void finish_products(float (&sums)[Count]) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

/// maximum
INLINE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

/// minimum
INLINE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

/// quick_exp2 quick_reciprocal
// One instruction each. Subnormal numbers count as zero.
INLINE float quick_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float quick_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

/// round_tf32
INLINE float round_tf32(float x) { unsigned y; asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(y) : "f"(x)); return __int_as_float(y); }

/// two_float16
INLINE unsigned two_float16(float a, float b) { unsigned y; asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(y) : "f"(a), "f"(b)); return y; }

/// two_bfloat16
INLINE unsigned two_bfloat16(float a, float b) { unsigned y; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(y) : "f"(a), "f"(b)); return y; }

/// from_float16
INLINE float from_float16(unsigned short x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }

/// with_bits
INLINE unsigned with_bits(unsigned base, unsigned word, unsigned mask) {
    asm("lop3.b32 %0, %1, %2, %0, 0xea;" : "+r"(base) : "r"(word), "r"(mask));
    return base;
}

/// add_float16
// A warp's sums += 16 rows by 8 columns, over 16 terms.
INLINE void add_float16(float (&s)[4], Words<4> a, unsigned b, unsigned c) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b), "r"(c));
}

/// add_bfloat16
// A warp's sums += 16 rows by 8 columns, over 16 terms.
INLINE void add_bfloat16(float (&s)[4], Words<4> a, unsigned b, unsigned c) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b), "r"(c));
}

/// sum_float16 scale_float16
// On two numbers in each word.
INLINE unsigned sum_float16(unsigned a, unsigned b) { asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
INLINE unsigned scale_float16(unsigned a, unsigned b) { asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
INLINE unsigned scale_float16(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

/// sum_bfloat16 scale_bfloat16
// On two numbers in each word.
INLINE unsigned sum_bfloat16(unsigned a, unsigned b) { asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
INLINE unsigned scale_bfloat16(unsigned a, unsigned b) { asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
INLINE unsigned scale_bfloat16(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

/// streamed
// For what is read once, in order: the L2 cache fetches the next 256 bytes too.
INLINE Words<4> streamed(const Words<4>* place) {
    Words<4> w;
    asm("ld.global.nc.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3]) : "l"(place));
    return w;
}
template <int Count> INLINE Words<Count> streamed(const Words<Count>* place) { return *place; }

/// copy_ahead await_copies
template <int Bytes> INLINE void copy_ahead(void* target, const void* source) {
    const unsigned place = __cvta_generic_to_shared(target);
    if constexpr (Bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(place), "l"(__cvta_generic_to_global(source)) : "memory");
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(place), "l"(__cvta_generic_to_global(source)), "n"(Bytes) : "memory");
}
INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// reach_cluster await_cluster
// The two halves of a barrier for all of a cluster's threads.
INLINE void reach_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
INLINE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// in_block
// What lies at this place in the shared memory of another block of the cluster.
INLINE float in_block(const float* place, int block) {
    unsigned theirs = __cvta_generic_to_shared(place);
    float found;
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(theirs) : "r"(block));
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(found) : "r"(theirs) : "memory");
    return found;
}

/// send_to_block
// Stores at this place in the shared memory of a block of the cluster, and counts the bytes on its barrier.
INLINE void send_to_block(float* place, float value, unsigned barrier, int block) {
    unsigned theirs = __cvta_generic_to_shared(place);
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(theirs) : "r"(block));
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(block));
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(theirs), "f"(value), "r"(barrier) : "memory");
}

/// let_next_start await_previous
// Under programmatic dependent launch. Until the wait, a kernel may only read what no kernel writes.
INLINE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// read_once
// For weights, which should displace nothing in the caches. ptxas would move an `ld.global.nc` below the wait.
INLINE Words<4> read_once(const Words<4>* place) {
    Words<4> w;
    unsigned long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
        : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3]) : "l"(place), "l"(policy) : "memory");
    return w;
}

/// prefetch
INLINE void prefetch(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }


/// widen_e4m3
// Two fp8 numbers as two fp16 ones, exactly.
INLINE unsigned widen_e4m3(unsigned short pair) { unsigned y; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(y) : "h"(pair)); return y; }

/// to_e4m3
// The code of the nearest finite fp8 number.
INLINE int to_e4m3(float x) { unsigned short y; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(y) : "f"(0.f), "f"(x)); return y; }

/// TensorMap load_box
// TMA. With a mask, the box goes to the same place in each of those blocks of the cluster, and counts on their barriers.
struct alignas(64) TensorMap { char bytes[128]; };
template <int Blocks> INLINE void load_box(unsigned place, const TensorMap& map, unsigned barrier, int x, int y, int z) {
    if constexpr (Blocks == 1)
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
            ::"r"(place), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
    else
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
            ::"r"(place), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"((unsigned short)((1 << Blocks) - 1)) : "memory");
}

/// load_permuted_box
// Of a map with five dimensions, at zero in the middle three.
template <int Blocks> INLINE void load_permuted_box(unsigned place, const TensorMap& map, unsigned barrier, int x, int y) {
    if constexpr (Blocks == 1)
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %5, %5, %5, %4}], [%2];"
            ::"r"(place), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(0) : "memory");
    else
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %5, %5, %5, %4}], [%2], %6;"
            ::"r"(place), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(0), "h"((unsigned short)((1 << Blocks) - 1)) : "memory");
}

/// load_pixels
// TMA's im2col mode: from channel `c` on, one tap of the windows that follow the one at (`w`, `h`) in image `n`.
INLINE void load_pixels(unsigned place, const TensorMap& map, unsigned barrier, int c, int w, int h, int n, short right, short down) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
        ::"r"(place), "l"(&map), "r"(barrier), "r"(c), "r"(w), "r"(h), "r"(n), "h"(right), "h"(down) : "memory");
}

/// start_barrier publish_barriers expect_bytes arrive arrive_in_block await_phase
// mbarriers, by their places in shared memory.
INLINE void start_barrier(unsigned barrier, int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory"); }
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void expect_bytes(unsigned barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
INLINE void arrive(unsigned barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
INLINE void arrive_in_block(unsigned barrier, int block) {
    asm volatile("{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [theirs]; }"
        ::"r"(barrier), "r"(block) : "memory");
}
INLINE void await_phase(unsigned barrier, int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
        ::"r"(barrier), "r"(parity) : "memory");
}

/// give_registers take_registers
template <int Count> INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

/// await_earlier_products
// Closes a group of products, and waits for the groups before it.
INLINE void await_earlier_products() { asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory"); }
