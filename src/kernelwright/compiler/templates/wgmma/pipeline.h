// The pipeline between a GEMM's producer and its consumers.

/// Pipeline
// Stages of operands in shared memory. After them lie a full and an empty barrier for each, and one for each consumer's turn.
template <int Stages, int StageBytes, int Cluster> struct Pipeline {
    const unsigned base = (unit_number(shared_memory()) + 63) / 64 * 1024;
    int stage = 0, phase = 0;

    __forceinline__ unsigned operands() const { return base + stage * StageBytes; }
    __forceinline__ unsigned full(int at) const { return base + Stages * StageBytes + 8 * at; }
    __forceinline__ unsigned empty(int at) const { return full(Stages + at); }
    __forceinline__ unsigned turn(int consumer) const { return full(2 * Stages + consumer); }
    __forceinline__ void advance() { if (++stage == Stages) stage = 0, phase ^= 1; }
    __forceinline__ void skip(int steps) { phase ^= (stage + steps) / Stages % 2, stage = (stage + steps) % Stages; }

    // `readers` are the warps of a block that read each stage.
    __forceinline__ void start(int readers) const {
        if (threadIdx.x == 0) {
            for (int at = 0; at < Stages; ++at) start_barrier(full(at), 1), start_barrier(empty(at), readers * Cluster);
            start_barrier(turn(0), 4), start_barrier(turn(1), 4), publish_barriers();
        }
        if constexpr (Cluster > 1) reach_cluster(), await_cluster();
        else __syncthreads();
    }
    __forceinline__ unsigned acquire() const { return await_phase(empty(stage), phase ^ 1), expect_bytes(full(stage), StageBytes), full(stage); }
    __forceinline__ void release(int at) const {
        if constexpr (Cluster > 1) { if (threadIdx.x % 32 < Cluster) arrive_in_block(empty(at), threadIdx.x % 32); }
        else if (threadIdx.x % 32 == 0) arrive(empty(at));
    }
    // No block may end while another can still arrive at its barriers.
    __forceinline__ void end() const { if constexpr (Cluster > 1) reach_cluster(), await_cluster(); }
};

/// swizzled
// A matrix descriptor, for lines of 128 bytes. Eight lines take 1 kB. Where lines run across K, each 64 of them are a box of 8 kB.
INLINE unsigned long swizzled(unsigned place) { return 1ul << 62 | 64ul << 32 | 512 << 16 | place >> 4 & 0x3fff; }

/// gather_runs
// Swaps sums within each four lanes, so that of every 32 columns a lane holds 8 neighbours.
template <int Count> INLINE void gather_runs(float (&sums)[Count]) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
        for (int at = 0; at < Count; ++at) {
            if (at & 4 * bit) continue;
            const bool is_high = threadIdx.x & bit;
            const float theirs = __shfl_xor_sync(~0u, is_high ? sums[at] : sums[at + 4 * bit], bit);
            sums[at] = is_high ? theirs : sums[at], sums[at + 4 * bit] = is_high ? sums[at + 4 * bit] : theirs;
        }
}

/// one_plus_erf
// Within 3e-6. The polynomial is log2(erfc(t)), and falls all the way to minus infinity.
INLINE float one_plus_erf(float x) {
    const float t = abs(x);
    const float slope = fmaf(fmaf(fmaf(fmaf(-0.00260984383f, t, 0.0284338216f), t, -0.147367997f), t, -0.919045892f), t, -1.62782513f);
    const float tail = quick_exp2(slope * t);
    return x < 0 ? tail : 2 - tail;
}

/// over_one_plus_exp
INLINE float over_one_plus_exp(float x) { return quick_reciprocal(1 + quick_exp2(x * 1.44269504f)); }
