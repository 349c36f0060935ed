// Transposes and checksums, in paragraphs as in vector.h.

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

/// Scratch
// Floats for one thread: on its stack, unless they are many.
template <long Count> struct Scratch {
    alignas(64) float few[Count <= 1 << 16 ? Count : 1];
    float* const all = Count <= 1 << 16 ? few : new float[Count];
    ~Scratch() { if (all != few) delete[] all; }
    float* operator+(long offset) { return all + offset; }
    float& operator[](long offset) { return all[offset]; }
};
