// Helpers for generated C++. Each paragraph is copied only into files that use one of its names;
// `exp_floats` stands for a call of `exp` on `floats`.
// They use the compiler's vector types, so one source suits AVX-512, AVX2 and NEON. W is the number of lanes.

/// vec floats doubles ints longs element
template <class T> struct Vector { typedef T type __attribute__((vector_size(W * sizeof(T)))); };
template <class T> using vec = typename Vector<T>::type;
template <class V> using element = decltype(+V{}[0]);
using floats = vec<float>;
using doubles = vec<double>;
using ints = vec<int>;  // also for booleans: -1 is true
using longs = vec<long>;

/// splat
template <class T> INLINE vec<T> splat(T x) { return x - vec<T>{}; }

/// cast
template <class T> INLINE vec<T> cast(auto x) { return __builtin_convertvector(x, vec<T>); }
#if (defined(__AVX512F__) && W == 16) || (defined(__AVX2__) && W == 8)
template <> INLINE ints cast<int>(vec<unsigned char> x) { ints y; asm("vpmovzxbd %1, %0" : "=v"(y) : "m"(x)); return y; }
template <> INLINE ints cast<int>(vec<unsigned short> x) { ints y; asm("vpmovzxwd %1, %0" : "=v"(y) : "vm"(x)); return y; }
template <> INLINE ints cast<int>(vec<signed char> x) { ints y; asm("vpmovsxbd %1, %0" : "=v"(y) : "m"(x)); return y; }
#endif

/// lane
const ints lane = {LANE_NUMBERS};

/// bit_cast
template <class T> INLINE T bit_cast(auto x) { T y; __builtin_memcpy(&y, &x, sizeof y); return y; }

/// float_bits as_float double_bits as_double
INLINE int float_bits(float x) { return bit_cast<int>(x); }
INLINE ints float_bits(floats x) { return (ints)x; }
INLINE float as_float(int x) { return bit_cast<float>(x); }
INLINE floats as_float(ints x) { return (floats)x; }
INLINE long double_bits(double x) { return bit_cast<long>(x); }
INLINE longs double_bits(doubles x) { return (longs)x; }
INLINE double as_double(long x) { return bit_cast<double>(x); }
INLINE doubles as_double(longs x) { return (doubles)x; }

/// where
template <class V> INLINE V where(auto condition, V a, V b) {
#ifdef __AVX512F__  // g++ 12 and 13 crash on a scalar condition between vectors
    if constexpr (sizeof(condition) <= sizeof(int) && sizeof(V) >= sizeof(ints)) return where(splat<int>(-bool(condition)), a, b);
#endif
    if constexpr (sizeof(condition) <= sizeof(int) || sizeof(condition) == sizeof(V)) return condition ? a : b;
    else if constexpr (sizeof(condition) < sizeof(V)) return cast<long>(condition) ? a : b;
    else return cast<int>(condition) ? a : b;
}

/// maximum
template <class V> INLINE V maximum(V a, V b) { return b != b ? b : a < b ? b : a; }  // passes NaN on
#if (defined(__AVX512F__) && W == 16) || (defined(__AVX2__) && W == 8)
INLINE floats maximum(floats a, floats b) { asm("vmaxps %0, %1, %0" : "+v"(a) : "v"(b)); return (floats)((ints)a | (b != b)); }
#endif

/// minimum
template <class V> INLINE V minimum(V a, V b) { return b != b ? b : b < a ? b : a; }  // passes NaN on
#if (defined(__AVX512F__) && W == 16) || (defined(__AVX2__) && W == 8)
INLINE floats minimum(floats a, floats b) { asm("vminps %0, %1, %0" : "+v"(a) : "v"(b)); return (floats)((ints)a | (b != b)); }
#endif

/// abs
INLINE floats abs(floats x) { return (floats)((ints)x & 0x7fffffff); }
template <class V> INLINE V abs(V x) { return x <= 0 ? 0 - x : x; }

/// fma
template <class V> INLINE V fma(V a, V b, V c) { return a * b + c; }
INLINE floats fma(floats a, floats b, floats c) {
#if (defined(__AVX512F__) && W == 16) || (defined(__FMA__) && W <= 8)
    asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#elif defined(__aarch64__) && W == 4
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
#else
    c += a * b;
#endif
    return c;
}

/// pick
// Lane k takes element First + k * Step of a and b laid end to end.
template <int First, int Step, class V> INLINE V pick(V a, V b) {
#ifdef __clang__
    V out;
    for (int k = 0, at = First; k < W; ++k, at += Step) out[k] = at < W ? a[at] : b[at - W];
    return out;
#else
    return __builtin_shuffle(a, b, __builtin_convertvector(lane * Step + First, decltype(a < b)));
#endif
}

/// permuted
// Lane k takes lane at[k] of x.
template <class V> INLINE V permuted(V x, ints at) {
#ifdef __clang__
    V out;
    for (int k = 0; k < W; ++k) out[k] = x[at[k] & (W - 1)];
    return out;
#else
    return __builtin_shuffle(x, __builtin_convertvector(at, decltype(x < x)));
#endif
}

/// Live every_lane first_lanes
using Live = unsigned;  // one bit for each lane that may touch memory
constexpr Live every_lane = (1u << W) - 1;
INLINE Live first_lanes(long count) { return count >= W ? every_lane : count <= 0 ? 0 : (1u << count) - 1; }

/// live_if
INLINE Live live_if(bool condition) { return condition ? every_lane : 0; }
INLINE Live live_if(ints condition) {
#if defined(__AVX512DQ__) && W == 16
    return __builtin_ia32_cvtd2mask512(condition);
#elif defined(__AVX2__) && W == 8
    return __builtin_ia32_movmskps256((floats)condition);
#elif defined(__AVX2__) && W == 4
    return __builtin_ia32_movmskps((floats)condition);
#endif
    Live live = 0;
    for (int k = 0; k < W; ++k) live |= (condition[k] & 1u) << k;
    return live;
}

/// lanes_below
// The lanes k for which first + k * Step < limit.
template <int Step> INLINE Live lanes_below(long first, long limit) {
    if constexpr (Step > 0) return first_lanes((limit - first + Step - 1) / Step);
    else return every_lane & ~lanes_below<-Step>(-first, 1 - limit);
}

/// is_live
INLINE ints is_live(Live live) { return ((int)live & (1 << lane)) != 0; }

/// load
// Reads every Step-th element. Lanes that are not live read nothing and are zero.
template <long Step = 1, class T> INLINE vec<T> load(const T* from, Live live = every_lane) {
    vec<T> out{};
#if defined(__AVX512F__) && W == 16 && __has_builtin(__builtin_ia32_loadups512_mask)
    if constexpr (Step == 1 && sizeof(T) == 4)
        if (!__builtin_constant_p(live))
            return (vec<T>)__builtin_ia32_loadups512_mask((const float*)from, floats{}, live);
#elif defined(__AVX2__) && W == 8
    if constexpr (Step == 1 && sizeof(T) == 4)
        if (live != every_lane) return (vec<T>)__builtin_ia32_maskloadps256((const floats*)from, is_live(live));
#endif
    if (__builtin_expect(live == every_lane, 1)) {
        if constexpr (Step == 1) return __builtin_memcpy(&out, from, sizeof out), out;
        else if constexpr (Step == -1 && sizeof(T) >= 4) return out = load(from + 1 - W), pick<W - 1, -1>(out, out);
        else if constexpr (Step == 2 && sizeof(T) >= 4) {
            vec<T> upper = load(from + W - 1);  // ends at the last element that is wanted
            return pick<0, 2>(load(from), pick<1, 1>(upper, upper));
        } else if constexpr ((Step == 3 || Step == 4) && sizeof(T) == 4 && W > 4) {
#pragma GCC unroll 4
            for (int part = 0; part < Step; ++part) {
                const int start = part * W - (part == Step - 1) * (Step - 1);
                const ints at = lane * int(Step) - start;
                out = at >= 0 ? permuted(load(from + start), at) : out;
            }
            return out;
        } else {
#pragma GCC unroll 16
            for (int k = 0; k < W; ++k) out[k] = from[k * Step];
            return out;
        }
    }
    T some[W] = {};
    for (; live; live &= live - 1) some[__builtin_ctz(live)] = from[__builtin_ctz(live) * Step];
    return __builtin_memcpy(&out, some, sizeof out), out;
}

/// gather
template <class T> INLINE vec<T> gather(const T* from, auto offsets, Live live = every_lane) {
#if (defined(__AVX512F__) && W == 16) || (defined(__AVX2__) && W == 8)
    if constexpr (sizeof(T) == 4 && sizeof(offsets) == sizeof(ints)) {  // resizing and padding read close neighbours
        const ints ahead = offsets - offsets[0];
        const unsigned last = ahead[31 - __builtin_clz(live | 1)];
        if ((live & 1) && last < W && !(live & live_if((vec<unsigned>)ahead > last)))
            return is_live(live) ? permuted(load(from + offsets[0], first_lanes(last + 1)), ahead) : vec<T>{};
    }
#endif
#if defined(__AVX512F__) && W == 16 && __has_builtin(__builtin_ia32_gathersiv16sf)
    if constexpr (sizeof(T) == 4 && sizeof(offsets) == 64)
        return (vec<T>)__builtin_ia32_gathersiv16sf(floats{}, from, offsets, live, 4);
#endif
    vec<T> out{};
    if (__builtin_expect(live == every_lane, 1)) {
        if (live_if(cast<int>(offsets - offsets[0] == cast<element<decltype(offsets)>>(lane))) == every_lane)
            return load(from + offsets[0]);  // as in the middle of a padded row
#pragma GCC unroll 16
        for (int k = 0; k < W; ++k) out[k] = from[offsets[k]];
        return out;
    }
    for (int k = 0; k < W; ++k) if (live >> k & 1) out[k] = from[offsets[k]];
    return out;
}

/// store
template <long Step = 1, class T> INLINE void store(T* to, vec<T> x, Live live = every_lane) {
    if (__builtin_expect(live == every_lane, 1)) {
        if constexpr (Step == 1) return (void)__builtin_memcpy(to, &x, sizeof x);
        else if constexpr (Step == -1 && sizeof(T) >= 4) return store(to + 1 - W, pick<W - 1, -1>(x, x));
    }
#if defined(__AVX512F__) && W == 16 && __has_builtin(__builtin_ia32_storeups512_mask)
    if constexpr (Step == 1 && sizeof(T) == 4) return __builtin_ia32_storeups512_mask((float*)to, (floats)x, live);
#endif
    for (int k = 0; k < W; ++k) if (live >> k & 1) to[k * Step] = x[k];
}

/// weave
// Stores a[0], b[0], ..., a[1], b[1], ... The live lanes must be the first ones.
template <class T, class V> INLINE void weave(T* to, Live live, V first, auto... others) {
    constexpr int count = 1 + sizeof...(others);
    const V all[] = {first, others...};
#pragma GCC unroll 4
    for (int part = 0; part < count; ++part) {
        const ints at = lane + part * W;
        auto out = permuted(all[0], at / count);
#pragma GCC unroll 4
        for (int k = 1; k < count; ++k) out = where(at % count == k, permuted(all[k], at / count), out);
        store(to + part * W, cast<T>(out), first_lanes(__builtin_popcount(live) * count - part * W));
    }
}

/// scatter
template <class T> INLINE void scatter(T* to, auto offsets, vec<T> x, Live live = every_lane) {
    for (int k = 0; k < W; ++k) if (live >> k & 1) to[offsets[k]] = x[k];
}

/// stream finish_streams
// Writes round the cache, which saves reading each line first.
template <class T> INLINE void stream(T* to, vec<T> x, Live live = every_lane) {
#if (defined(__AVX512F__) && W == 16) || (defined(__AVX2__) && W == 8)
    if constexpr (sizeof(T) == 4)
        if (live == every_lane && (unsigned long)to % sizeof x == 0) {
            asm("vmovntps %1, %0" : "=m"(*(vec<T>*)to) : "v"(x));
            return;
        }
#endif
    store(to, x, live);
}
INLINE void finish_streams() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

/// from_bfloat16 to_bfloat16
INLINE floats from_bfloat16(vec<unsigned short> x) { return (floats)(cast<int>(x) << 16); }
INLINE vec<unsigned short> to_bfloat16(floats x) {
    ints bits = (ints)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return cast<unsigned short>(x != x ? 0x7fc0 : rounded);
}
INLINE float from_bfloat16(unsigned short x) { return bit_cast<float>(unsigned(x) << 16); }
INLINE unsigned short to_bfloat16(float x) { return to_bfloat16(splat(x))[0]; }

/// from_float16 to_float16
INLINE floats from_float16(vec<unsigned short> x) {
#if (defined(__AVX512F__) && W == 16) || (defined(__F16C__) && W == 8)
    floats out;
    asm("vcvtph2ps %1, %0" : "=v"(out) : "v"(x));
    return out;
#else
    ints bits = cast<int>(x), size = (bits & 0x7fff) << 13;
    ints wide = size >= 0x0f800000 ? size | 0x7f800000 : (ints)((floats)size * 0x1p112f);
    return (floats)(wide | (bits & 0x8000) << 16);
#endif
}
INLINE vec<unsigned short> to_float16(floats x) {
    ints size = (ints)x & 0x7fffffff;
    ints normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    ints tiny = (ints)((floats)size + 0.5f) - 0x3f000000;  // the addition rounds to a multiple of 2^-24
    ints half = size > 0x7f800000 ? 0x7e00 : size >= 0x47800000 ? 0x7c00 : size < 0x38800000 ? tiny : normal;
    return cast<unsigned short>(half | ((ints)x >> 16 & 0x8000));
}
INLINE float from_float16(unsigned short x) { return from_float16(splat(x))[0]; }
INLINE unsigned short to_float16(float x) { return to_float16(splat(x))[0]; }

/// from_e4m3
INLINE floats from_e4m3(floats byte) {
    ints bits = cast<int>(byte), size = bits & 127;
    floats number = size < 8 ? cast<float>(size) * 0x1p-9f : (floats)((size + (120 << 3)) << 20);
    return (floats)((ints)number | (size == 127) | bits >> 7 << 31);
}
INLINE float from_e4m3(float byte) { return from_e4m3(splat(byte))[0]; }

/// to_e4m3
// The anchor's last place is the format's, so adding it rounds.
INLINE ints to_e4m3(floats x) {
    floats size = (floats)((ints)x & 0x7fffffff), finite = size < 448.f ? size : splat(448.f);
    ints binade = (ints)finite >> 23, least = splat(121), power = binade > least ? binade : least, anchor = (power + 20) << 23;
    ints code = (ints)(finite + (floats)anchor) - anchor + ((power - least) << 3);
    return code | (x != x) & 127 | (ints)x >> 24 & 128;
}
INLINE int to_e4m3(float x) { return to_e4m3(splat(x))[0]; }

/// checked
// Clamps an index, and notes whether it had to.
template <class V> INLINE V checked(V index, long extent, int& failed, Live live = every_lane) {
    if constexpr (sizeof(V) <= sizeof(long)) {
        failed |= index < 0 || index >= extent;
        return index < 0 || index >= extent ? 0 : index;
    } else {
        auto outside = (index < 0) | (index >= element<V>(extent));
        failed |= (live_if(cast<int>(outside)) & live) != 0;
        return outside ? 0 : index;
    }
}

/// across
// Joins all lanes into one value.
template <int Half = W / 2, class V> INLINE auto across(V x, auto join) {
    if constexpr (Half) return across<Half / 2>(join(x, pick<Half, 1>(x, x)), join);
    else return +x[0];
}

/// add_of
const auto add_of = [](auto a, auto b) { return a + b; };

/// mul_of
const auto mul_of = [](auto a, auto b) { return a * b; };

/// maximum_of
const auto maximum_of = [](auto a, auto b) { return maximum(a, b); };

/// minimum_of
const auto minimum_of = [](auto a, auto b) { return minimum(a, b); };

/// LongSum
// Adds short runs in V and the runs in double, so that the error does not grow with the length.
template <class V, class Run = V> struct LongSum {
    Run recent{};
    doubles earlier{};
    int count = 0;
    INLINE void add(V x) {
        recent += x;
        if (++count == 32) earlier += cast<double>(V(recent)), recent = Run{}, count = 0;
    }
    INLINE doubles total() const { return earlier + cast<double>(V(recent)); }
};

/// FourSums
// Terms go to four sums in turn. Equal terms round the same way each time, so one sum would drift four times as far.
template <class V> struct FourSums {
    V a{}, b{}, c{}, d{};
    INLINE void operator+=(V x) { const V next = a + x; a = b, b = c, c = d, d = next; }
    INLINE operator V() const { return (a + b) + (c + d); }
};

/// Winner
// The best value in each lane, and where it was. NaN beats any number, and the earlier position wins a tie.
template <bool Largest, class V, class P> struct Winner {
    V best;
    P at;
    INLINE void add(V x, P position) {
        ints earlier = cast<int>(position < at), better = cast<int>(Largest ? x > best : x < best);
        ints first_nan = cast<int>(x != x) & (cast<int>(best == best) | earlier);
        ints wins = better | (cast<int>(x == best) & earlier) | first_nan;
        best = where(wins, x, best), at = where(wins, position, at);
    }
    template <int Half = W / 2> INLINE auto overall() {
        if constexpr (Half) return add(pick<Half, 1>(best, best), pick<Half, 1>(at, at)), overall<Half / 2>();
        else return +at[0];
    }
};

/// prefix
// Each lane joined with all the lanes before it.
template <int Shift = 1, class V> INLINE V prefix(V x, V identity, auto join) {
    if constexpr (Shift < W) return prefix<2 * Shift>(join(x, pick<W - Shift, 1>(identity, x)), identity, join);
    else return x;
}
