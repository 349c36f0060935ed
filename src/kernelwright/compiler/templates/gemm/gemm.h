// The inner loops of a GEMM, in paragraphs as in vector.h.

/// pack_across
// Fills vector v of each row of a panel from up to W columns, each of which is contiguous along the depth.
template <long Step, int Vectors>
INLINE void pack_across(floats (*panel)[Vectors], long v, const float* from, long columns, long depth) {
    long k = 0;
    for (; columns >= W && k + W <= depth; k += W) {
        floats square[W];
#pragma GCC unroll 16
        for (int row = 0; row < W; ++row) {
            square[row] = load(from + row * Step + k);
            __builtin_prefetch(from + (row + W) * Step + k, 0, 2);
        }
        transpose(square);
#pragma GCC unroll 16
        for (int row = 0; row < W; ++row) panel[k + row][v] = square[row];
    }
    for (; k < depth; ++k) panel[k][v] = load<Step>(from + k, first_lanes(columns));
}

/// unrolled EACH
// Calls body<0>() to body<Count - 1>(). With constant indices, an array of sums stays in registers.
template <int Count> INLINE void unrolled(auto body) {
    if constexpr (Count > 0) unrolled<Count - 1>(body), body.template operator()<Count - 1>();
}
#define EACH(name) [&]<int name>() __attribute__((always_inline))

/// multiply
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

/// list_live_rows
// Task `at` of `tasks` takes an even share of the live rows, in whole blocks. Gives how many it has listed.
// dead[m] counts the dead rows before row m.
template <int Block> INLINE long list_live_rows(int* listed, const int* dead, long rows, long at, long tasks) {
    const long live = rows - dead[rows], share = (live + tasks * Block - 1) / (tasks * Block) * Block;
    long row = 0, count = 0;
    for (long end = rows; row < end;) {
        const long middle = (row + end) / 2;
        if (middle + 1 - dead[middle + 1] > at * share) end = middle;
        else row = middle + 1;
    }
    for (; row < rows && count < share; ++row) listed[count] = row, count += dead[row + 1] == dead[row];
    return count;
}
