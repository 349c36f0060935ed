// For sorts, in paragraphs as in vector.h.

/// SortedRow
// Distinct keys whose low 32 bits rise already, so a stable sort by the high 32 orders them.
template <long Count> struct SortedRow {
    static constexpr long size = (Count + W - 1) / W * W;
    static constexpr bool is_long = Count > 2048;
    alignas(64) long few[is_long ? 1 : 2 * size];
    long* const memory = is_long ? new long[2 * size] : few;
    long *keys = memory, *spare = memory + size;
    ~SortedRow() { if (is_long) delete[] memory; }
    INLINE void put(long at, longs x) { store(keys + at, x); }
    INLINE longs operator[](long vector) const { return load(keys + vector * W); }
    void exchange() { long* const old = keys; keys = spare, spare = old; }

    // A key's place is the number of smaller keys, and of equal ones before it.
    void by_counting() {
        constexpr int Lanes = 2 * W;
        typedef int Halves __attribute__((vector_size(4 * Lanes)));
        int high[(Count + Lanes - 1) / Lanes * Lanes] = {};
        for (int at = 0; at < Count; ++at) high[at] = keys[at] >> 32;
        for (int first = 0; first < Count; first += Lanes) {
            Halves own, places, ranks = first + Halves{};
            for (int k = 0; k < Lanes; ++k) own[k] = high[first + k], places[k] = first + k;
            const int end = first + Lanes < Count ? first + Lanes : Count;
#pragma GCC unroll 4
            for (int at = 0; at < first; ++at) ranks += high[at] > own;
            for (int at = first; at < end; ++at) ranks -= (high[at] < own) | ((high[at] == own) & (at < places));
#pragma GCC unroll 4
            for (int at = end; at < Count; ++at) ranks -= high[at] < own;
            for (int at = first; at < end; ++at) spare[ranks[at - first]] = keys[at];
        }
        for (long at = Count; at < size; ++at) spare[at] = 0;
        exchange();
    }

    // A byte at a time, from the lowest. One that all keys share takes no pass.
    void by_radix() {
        const auto digit = [](long key, int byte) { return (key >> (32 + 8 * byte) & 255) ^ (byte == 3) << 7; };
        unsigned starts[4][256] = {};
        for (long at = 0; at < Count; ++at)
#pragma GCC unroll 4
            for (int byte = 0; byte < 4; ++byte) ++starts[byte][digit(keys[at], byte)];
        for (long at = Count; at < size; ++at) spare[at] = 0;
        for (int byte = 0; byte < 4; ++byte) {
            unsigned* const next = starts[byte];
            if (next[digit(keys[0], byte)] == Count) continue;
            for (unsigned at = 0, total = 0; at < 256; ++at) total += next[at], next[at] = total - next[at];
            for (long at = 0; at < Count; ++at) spare[next[digit(keys[at], byte)]++] = keys[at];
            exchange();
        }
    }

    void sort() { if constexpr (Count <= 64 * W) by_counting(); else by_radix(); }
};
