// Helpers in plain C++. Each paragraph is copied only into files that use one of its names.

/// where
template <class T> INLINE T where(bool condition, T a, T b) { return condition ? a : b; }

/// maximum
template <class T> INLINE T maximum(T a, T b) { return b != b || a < b ? b : a; }

/// minimum
template <class T> INLINE T minimum(T a, T b) { return b != b || b < a ? b : a; }

/// float_bits
INLINE int float_bits(float x) { return __float_as_int(x); }

/// as_float
INLINE float as_float(int x) { return __int_as_float(x); }

/// double_bits
INLINE long double_bits(double x) { return __double_as_longlong(x); }

/// as_double
INLINE double as_double(long x) { return __longlong_as_double(x); }

/// binade
INLINE float binade(float x) { return __int_as_float(__float_as_int(x) & 0x7f800000); }

/// to_float16
INLINE unsigned short to_float16(float x) { return two_float16(x, 0); }

/// to_bfloat16
INLINE unsigned short to_bfloat16(float x) { return two_bfloat16(x, 0); }

/// from_bfloat16
INLINE float from_bfloat16(unsigned short x) { return __int_as_float(x << 16); }

/// tf32_unit
INLINE Unit tf32_unit(const float* x) {
    Unit unit;
#pragma unroll
    for (int at = 0; at < 4; ++at) unit.words[at] = __float_as_int(round_tf32(x[at]));
    return unit;
}

/// f16_unit
INLINE Unit f16_unit(const float* x) {
    return {{two_float16(x[0], x[1]), two_float16(x[2], x[3]), two_float16(x[4], x[5]), two_float16(x[6], x[7])}};
}

/// bf16_unit
INLINE Unit bf16_unit(const float* x) {
    return {{two_bfloat16(x[0], x[1]), two_bfloat16(x[2], x[3]), two_bfloat16(x[4], x[5]), two_bfloat16(x[6], x[7])}};
}

/// scaled_unit
// Nothing vanishes, so that a loss shows as a tiny sum.
INLINE Unit scaled_unit(const float* x, float scale) {
    float y[8];
#pragma unroll
    for (int at = 0; at < 8; ++at) y[at] = abs(x[at] * scale) < 0x1p-24f && x[at] != 0 ? 0x1p-24f : x[at] * scale;
    return f16_unit(y);
}

/// operand
// Groups of 8 rows follow one another. `place` has the first unit in its low half, and the way to the second in its high.
INLINE unsigned long operand(unsigned place) { return 8ul << 32 | place; }

/// lay_down
// From the tensor cores' order to lines of positions, with phases side by side. The pitch avoids bank conflicts.
template <int Phases, int Count> INLINE void lay_down(float* lines, const float (&sums)[Count], int thread) {
    const int row = thread / 32 * 16 + thread % 32 / 4, column = thread % 4 * 2;
    float* const corner = lines + column / Phases * 68 * Phases + column % Phases + row * Phases;
#pragma unroll
    for (int at = 0; at < Count; at += 2) {
        float* const place = corner + at / 4 * 8 * 68 + at % 4 * 4 * Phases;
        if constexpr (Phases > 1) *(float2*)place = {sums[at], sums[at + 1]};
        else place[0] = sums[at], place[68] = sums[at + 1];
    }
}

/// Quick Careful
struct Quick { static constexpr bool repairs = false; static constexpr int unroll = 32; };
struct Careful { static constexpr bool repairs = true; static constexpr int unroll = 1; };

/// lay_out_sums
// From the tensor cores' order to a line for each column.
template <int Pitch, int Tiles, int Panels> INLINE void lay_out_sums(float* corner, const float (&sums)[Tiles][Panels][4]) {
#pragma unroll
    for (int at = 0; at < Tiles * Panels * 4; ++at) {
        const int tile = at / 4 / Panels, panel = at / 4 % Panels;
        corner[(panel * 8 + at % 2) * Pitch + tile * 2 + at / 2 % 2] = sums[tile][panel][at % 4];
    }
}

/// slide_patch
// Each line of inputs is read once for all the outputs that need it. Lines of taps are padded to multiples of four.
template <int Height, int Width, int Down, int Along, int RowGap, int Gap, int Pitch, int Rows, int Columns>
INLINE void slide_patch(float (&sums)[Rows][Columns], const float* corner, const float* taps) {
    constexpr int span = ((Columns - 1) * Along + (Width - 1) * Gap + 4) / 4, fours = (Width + 3) / 4;
    constexpr int lines = (Rows - 1) * Down + (Height - 1) * RowGap + 1;
#pragma unroll (Height * Width * Rows * Columns <= 1024 ? lines : 1)
    for (int line = 0; line < lines; ++line) {
        Words<4> inputs[span];
#pragma unroll
        for (int at = 0; at < span; ++at) inputs[at] = ((const Words<4>*)(corner + line * Pitch))[at];
#pragma unroll
        for (int row = 0; row < Rows; ++row) {
            const unsigned below = line - row * Down;
            if (below > (Height - 1) * RowGap || below % RowGap) continue;
            Words<4> four;
#pragma unroll
            for (int tap = 0; tap < Width; ++tap) {
                if (tap % 4 == 0) four = ((const Words<4>*)taps)[below / RowGap * fours + tap / 4];
#pragma unroll
                for (int column = 0, at = tap * Gap; column < Columns; ++column, at += Along) {
                    const float input = __int_as_float(inputs[at / 4].at[at % 4]);
                    sums[row][column] = fmaf(input, __int_as_float(four.at[tap % 4]), sums[row][column]);
                }
            }
        }
    }
}

/// checked
template <class T> INLINE T checked(T index, long extent, bool& failed) {
    failed |= index < 0 | index >= extent;
    return minimum(maximum(index, T(0)), T(extent - 1));
}

/// sum_segments
// A warp that meets a run longer than `Longest` leaves its work for all of the block's warps to share.
template <int Warps, int Sharers, int Longest, int Outputs, class Item, class Length, class Add>
INLINE void sum_segments(float (&sums)[Outputs], Item item_of, Length length_of, Add add) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, length = length_of(item_of(warp));
    float* const shares = (float*)shared_memory();
    int* const is_long = (int*)(shares + 32 * Warps * Outputs);
    const bool needs_help = __any_sync(~0u, length > Longest);
    if (lane == 0) is_long[warp] = needs_help;
    if (__syncthreads_or(needs_help)) {
        for (int other = 0; other < Warps; ++other) {
            if (!is_long[other]) continue;
            float share[Outputs] = {};
            add(item_of(other), length_of(item_of(other)), warp * Sharers + lane % Sharers, Warps * Sharers, share);
#pragma unroll
            for (int at = 0; at < Outputs; ++at) shares[at * 32 * Warps + threadIdx.x] = share[at];
            __syncthreads();
#pragma unroll
            for (int at = 0; at < Outputs; ++at)
                for (int from = 0; from < Warps && warp == other; ++from) sums[at] += shares[(at * Warps + from) * 32 + lane];
            __syncthreads();
        }
    }
    if (!needs_help) add(item_of(warp), length, lane % Sharers, Sharers, sums);
#pragma unroll
    for (int at = 0; at < Outputs; ++at)
#pragma unroll
        for (int gap = 1; gap < Sharers; gap *= 2) sums[at] += __shfl_xor_sync(~0u, sums[at], gap);
}

/// join_warp
template <class Join> INLINE float join_warp(float own, Join join) {
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) own = join(own, __shfl_xor_sync(~0u, own, gap));
    return own;
}

/// join_row
// Over all threads of a row's blocks. Each gets the same result.
template <int Blocks, int Warps, class Join> INLINE float join_row(float own, float* slots, float none, Join join) {
    own = join_warp(own, join);
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = own;
    if constexpr (Blocks > 1) reach_cluster(), await_cluster();
    else __syncthreads();
    own = none;
    for (int at = threadIdx.x % 32; at < Blocks * Warps; at += 32)
        own = join(own, Blocks > 1 ? in_block(slots + at % Warps, at / Warps) : slots[at]);
    return join_warp(own, join);
}

/// scan_block
// Joins the carry and what all earlier threads hold, and then moves the carry past the block.
template <int Warps, class Join> INLINE float scan_block(float own, float& carry, float* slots, float none, Join join) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) {
        const float earlier = __shfl_up_sync(~0u, own, gap);
        if (lane >= gap) own = join(earlier, own);
    }
    if (lane == 31) slots[warp] = own;
    own = __shfl_up_sync(~0u, own, 1);
    __syncthreads();
    float before = none, total = none;
#pragma unroll
    for (int at = 0; at < Warps; ++at) before = at == warp ? total : before, total = join(total, slots[at]);
    before = join(carry, lane ? join(before, own) : before);
    carry = join(carry, total);
    return before;
}

/// add_of
struct add_of { __device__ float operator()(float a, float b) const { return a + b; } };

/// mul_of
struct mul_of { __device__ float operator()(float a, float b) const { return a * b; } };

/// maximum_of
struct maximum_of { __device__ float operator()(float a, float b) const { return maximum(a, b); } };

/// minimum_of
struct minimum_of { __device__ float operator()(float a, float b) const { return minimum(a, b); } };

/// diagonal_sum
// Of a warp's 8 by 8 products, where row i and column i hold the same stretch of two vectors.
INLINE float diagonal_sum(float even, float odd) {
    const int lane = threadIdx.x % 32;
    return join_warp(lane % 4 != lane / 8 ? 0.f : lane / 4 % 2 ? odd : even, add_of{});
}

/// join_quad
template <class Join> INLINE float join_quad(float own, Join join) {
    own = join(own, __shfl_xor_sync(~0u, own, 1));
    return join(own, __shfl_xor_sync(~0u, own, 2));
}

/// join_rows
// Among the eight threads of a warp that hold the same columns.
template <class Join> INLINE float join_rows(float own, Join join) {
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) own = join(own, __shfl_xor_sync(~0u, own, lanes));
    return own;
}

/// join_softmax Weighed
// Partial results of one row, each with its own peak. `read(part, at)` gives a peak, a mass or a sum, for 0, 1 or 2.
struct Weighed { float peak, mass, sum; };
template <int Parts, class Read> INLINE Weighed join_softmax(Read read, float sink = -INFINITY) {
    Weighed parts[Parts], all{sink, 0, 0};
#pragma unroll
    for (int at = 0; at < Parts; ++at) parts[at] = {read(at, 0), read(at, 1), read(at, 2)};
#pragma unroll
    for (const Weighed& part : parts) all.peak = fmaxf(all.peak, part.peak);
    const float anchor = all.peak == -INFINITY ? 0 : all.peak;
    all.mass = __expf(sink - anchor);
#pragma unroll
    for (const Weighed& part : parts) {
        const float fade = __expf(part.peak - anchor);
        all.mass += fade * part.mass, all.sum += fade * part.sum;
    }
    return all;
}

/// divide
// Rounded as __fdiv_rn would, without its branch, for a divisor that many quotients share.
INLINE float divide(float a, float b) {
    const float scale = fabsf(b) > 0x1p32f ? 0x1p-64f : fabsf(b) < 0x1p-32f ? 0x1p64f : 1.f;
    const float inverse = __fdiv_rn(1.f, b * scale), rough = a * scale * inverse;
    const float better = fmaf(fmaf(rough, -(b * scale), a * scale), inverse, rough);
    return fabsf(better) > 0 ? better : rough;
}

/// from_e4m3
INLINE float from_e4m3(float byte) { return from_float16(widen_e4m3(int(byte))); }

/// to_two_bfloat16
INLINE unsigned to_two_bfloat16(unsigned halves) { return two_bfloat16(from_float16(halves), from_float16(halves >> 16)); }

/// from_int8
// Through the mantissa of 2^23, which is quicker than a conversion.
INLINE float from_int8(unsigned word, int byte) {
    return __int_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7650 + byte)) - 8388736.f;
}
