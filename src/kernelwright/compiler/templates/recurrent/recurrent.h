// The product of a recurrent step. Each paragraph is copied only into files that use one of its names.

/// Hidden
// The hidden states of some rows, of which each block of a cluster has a whole copy, for this step and for the next.
// `Sharers` lanes split each column's sums. A block that has all of a step's states knows that no warp still reads
// those of the step before, so two copies need no other barrier.
template <int Blocks, int Sharers, int Rows, int Width> struct Hidden {
    static constexpr int across = 32 / Sharers, copies = Sharers / Rows;
    const int lane = threadIdx.x % 32, sharer = lane / across, row = sharer / copies, copy = sharer % copies;
    const int column = blockIdx.x % Blocks * (Width / Blocks) + threadIdx.x / 32 * across + lane % across;
    float* const states = (float*)(shared_memory() + 1);
    const unsigned barriers = 16 * unit_number(shared_memory());

    __device__ __forceinline__ Hidden() {
        if constexpr (Blocks > 1) {
            if (threadIdx.x == 0) start_barrier(barriers, 1), start_barrier(barriers + 8, 1), publish_barriers();
            reach_cluster(), await_cluster();
        }
    }

    __device__ __forceinline__ void send(int step, float state) const {
        float* const place = states + (step % 2 * Rows + row) * Width + column;
        if constexpr (Blocks > 1) {
#pragma unroll
            for (int block = 0; block < Blocks; block += copies)
                if (copies <= Blocks || copy < Blocks) send_to_block(place, state, barriers + step % 2 * 8, block + copy);
            if (threadIdx.x == 0) expect_bytes(barriers + step % 2 * 8, 4 * Rows * Width);
        } else if (copy == 0) *place = state;
    }

    __device__ __forceinline__ void receive(int step) const {
        if constexpr (Blocks > 1) await_phase(barriers + step % 2 * 8, step / 2 % 2);
        else __syncthreads();
    }

    // Each lane takes the rows in its own order, so that it keeps the first half of its sums and gives the rest away.
    template <int Gates>
    __device__ __forceinline__ void multiply(int step, const float (&matrix)[Gates][Width / Sharers], float (&own)[Gates]) const {
        constexpr int chains = Rows * Gates > 2 ? 1 : 4 / (Rows * Gates);
        float sums[Rows][Gates][chains] = {};
#pragma unroll
        for (int first = 0; first < Width / Sharers; first += 4)
#pragma unroll
            for (int other = 0; other < Rows; ++other) {
                const Words<4> four = *(const Words<4>*)(states + (step % 2 * Rows + (other ^ row)) * Width + first * Sharers + 4 * sharer);
#pragma unroll
                for (int at = 0; at < 4 * Gates; ++at) {
                    float& sum = sums[other][at % Gates][at / Gates % chains];
                    sum = fmaf(__int_as_float(four.at[at / Gates]), matrix[at % Gates][first + at / Gates], sum);
                }
            }
#pragma unroll
        for (int gate = 0; gate < Gates; ++gate) {
            float rows[Rows];
#pragma unroll
            for (int at = 0; at < Rows * chains; ++at)
                rows[at % Rows] = at < Rows ? sums[at][gate][0] : rows[at % Rows] + sums[at % Rows][gate][at / Rows];
#pragma unroll
            for (int gap = 16; gap >= across; gap /= 2)
#pragma unroll
                for (int at = 0; at < Rows; ++at)
                    if (at == 0 || at < Rows * gap / 32) rows[at] += __shfl_xor_sync(~0u, rows[at + Rows * gap / 32], gap);
            own[gate] = rows[0];
        }
    }

    __device__ __forceinline__ void finish(int steps) const {
        if constexpr (Blocks > 1) receive(steps), reach_cluster(), await_cluster();
    }
};
