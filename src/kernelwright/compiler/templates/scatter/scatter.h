// For scatters, in paragraphs as in vector.h.

/// combine_at
// One lane after another, since two may have the same offset.
template <class T> INLINE void combine_at(T* to, auto offsets, vec<T> x, Live live, auto join) {
#pragma GCC unroll 16
    for (int k = 0; k < W; ++k) if (live >> k & 1) to[offsets[k]] = join(to[offsets[k]], T(x[k]));
}
