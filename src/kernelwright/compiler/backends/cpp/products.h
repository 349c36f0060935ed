// The inner loops of matmuls and convolutions, in paragraphs as in vector.h.

/// transpose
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

/// slide
// Rows outputs, each of one vector, of a filter over a padded plane. Each vector of inputs is loaded once for all of them.
template <int Rows, int Height, int Width, int StrideY, int StrideX, int GapY, int GapX, long Pitch>
INLINE void slide(floats (&sums)[Rows], const float* from, const float* weights) {
    constexpr int Band = Height + Rows < (W == 8 ? 15 : 30) ? Height : 4;  // taps whose weights are in registers at once
    floats block[Rows];
    unrolled<Rows>(EACH(Row) { block[Row] = floats{}; });
#pragma GCC unroll 1
    for (long x = 0; x < Width; ++x)
        unrolled<(Height + Band - 1) / Band>(EACH(Part) {
            constexpr int First = Part * Band, Taps = Height - First < Band ? Height - First : Band;
            floats weight[Taps];
            unrolled<Taps>(EACH(Tap) { weight[Tap] = splat(weights[(First + Tap) * Width + x]); });
            unrolled<(Rows - 1) * StrideY + (Taps - 1) * GapY + 1>(EACH(Y) {
                const floats input = load<StrideX>(from + (Y + First * GapY) * Pitch + x * GapX);
                unrolled<Rows>(EACH(Row) {
                    constexpr int Down = Y - Row * StrideY;
                    if constexpr (Down >= 0 && Down % GapY == 0 && Down / GapY < Taps)
                        block[Row] = fma(input, weight[Down / GapY], block[Row]);
                });
            });
        });
    unrolled<Rows>(EACH(Row) { sums[Row] = block[Row]; });
}

/// slide_across
// Count neighbouring outputs for one vector of channels. The first one's window starts at (y, x), which may be in the padding.
template <int Count, int Height, int Width, int Stride, int GapY, int GapX, long Lines, long Columns, long Down, long Along, long Tap>
INLINE void slide_across(auto& sums, long v, const float* image, const float* weights, long y, long x, Live live) {
    constexpr int Span = (Count - 1) * Stride + (Width - 1) * GapX + 1;
    floats block[Count];
    unrolled<Count>(EACH(At) { block[At] = floats{}; });
#pragma GCC unroll 1
    for (long row = 0; row < Height; ++row, y += GapY) {
        if ((unsigned long)y >= Lines) continue;
        floats weight[Width];
        unrolled<Width>(EACH(At) { weight[At] = load(weights + (row * Width + At) * Tap, live); });
        unrolled<Span>(EACH(X) {
            if (__builtin_expect((unsigned long)(x + X) >= Columns, 0)) return;
            const floats input = load(image + y * Down + (x + X) * Along, live);
            unrolled<Count>(EACH(At) {
                constexpr int Past = X - At * Stride;
                if constexpr (Past >= 0 && Past % GapX == 0 && Past / GapX < Width)
                    block[At] = fma(input, weight[Past / GapX], block[At]);
            });
        });
    }
    unrolled<Count>(EACH(At) { sums[At][v] = block[At]; });
}

/// hash_page
// Of 4 kB: UMAC's NH twice over, with a random key, and then mixed with a seed.
INLINE unsigned long hash_page(const void* page, const unsigned* key, unsigned long seed) {
    typedef unsigned Words __attribute__((vector_size(4 * W), aligned(1), may_alias));
    typedef unsigned long Pairs __attribute__((vector_size(4 * W)));
    Pairs sums[2] = {};
    for (long at = 0; at < 1024 / W; ++at)
#pragma GCC unroll 2
        for (int pass = 0; pass < 2; ++pass) {
            Pairs pairs = (Pairs)(((const Words*)page)[at] + ((const Words*)key)[at + pass]);
#if W == 16 && defined(__AVX512F__) || W == 8 && defined(__AVX2__)
            asm("vpmuludq %1, %0, %0" : "+v"(pairs) : "v"(pairs >> 32));
#else
            pairs = (pairs & 0xffffffff) * (pairs >> 32);
#endif
            sums[pass] += pairs;
        }
    const auto mixed = [](unsigned long x) {
        for (int round = 0; round < 2; ++round) x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
        return x ^ x >> 32;
    };
    unsigned long first = 0, second = 0;
    for (int k = 0; k < W / 2; ++k) first += sums[0][k], second += sums[1][k];
    return mixed(mixed(mixed(seed) ^ first) ^ second);
}

/// checksum_spans
// The sum of the hashes of each 4 kB of some spans of memory.
extern "C" void checksum_spans(const unsigned long (*spans)[2], int count, const unsigned* key, unsigned long* result) {
    unsigned long total = 0, size = 0;
    for (int which = 0; which < count; ++which) size += spans[which][1] - spans[which][0];
#pragma omp parallel reduction(+ : total) if (size > 1 << 17)
    for (int which = 0; which < count; ++which) {
        const unsigned long start = spans[which][0], end = spans[which][1];
#pragma omp for schedule(dynamic, 64) nowait
        for (unsigned long at = start; at < end; at += 4096) {
            char padded[4096];
            const void* page = (const void*)at;
            if (end - at < 4096) page = __builtin_memcpy(__builtin_memset(padded, 0, 4096), page, end - at);
            total += hash_page(page, key, at);
        }
    }
    *result = total;
}
