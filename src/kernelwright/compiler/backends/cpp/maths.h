// Vector forms of the maths functions, in paragraphs as in vector.h.

/// polynomial
// Coefficients run from the highest power down.
template <class V> INLINE V polynomial(V x, element<V> first, auto... rest) {
    V sum = splat(first);
    ((sum = fma(sum, x, splat<element<V>>(rest))), ...);
    return sum;
}

/// exp_parts
// x = n ln 2 + r. Gives exp(r) - 1, in steps that depend little on each other.
INLINE floats exp_parts(floats x, ints& n) {
    floats shifted = fma(x, splat(1.44269504f), splat(0x1.8000fep23f)), whole = shifted - 0x1.8000fep23f;
    n = (ints)shifted - 0x4b40007f;
    floats r = fma(whole, splat(-1.42860677e-06f), fma(whole, splat(-0.693145752f), x)), square = r * r;
    floats upper = fma(square, splat(0.001388251f), polynomial(r, 0.00836658f, 0.0416672f));
    return fma(square, fma(square, upper, polynomial(r, 0.16666543f, 0.49999997f)), r);
}

/// exp_above
// exp(x), or 0 where x is less than `least`. Without AVX-512, it holds only for x between -87 and 87.
INLINE floats exp_above(floats x, float least) {
    ints n;
    floats y = exp_parts(x, n);
#if defined(__AVX512F__) && W == 16 && __has_builtin(__builtin_ia32_scalefps512_mask)
    const auto is_kept = __builtin_ia32_cmpps512_mask(x, splat(least), 21 /* not less */, -1, 4);
    const floats whole = fma(x, splat(1.44269504f), splat(0x1.8000fep23f)) - 0x1.8000fep23f;  // shared with exp_parts
    return __builtin_ia32_scalefps512_mask(y + 1.f, whole, floats{}, is_kept, 4);
#else
    floats scale = (floats)((n + 127) << 23);
    return x < least ? 0.f : fma(y, scale, scale);
#endif
}

/// exp_floats pow_floats
INLINE floats exp(floats x) {
#if defined(__AVX512F__) && W == 16 && __has_builtin(__builtin_ia32_scalefps512_mask)
    asm("vminps %0, %1, %0" : "+v"(x) : "v"(splat(89.f)));  // passes NaN on
#else
    ints n, vanishes = x < -104.f;
    if (__builtin_expect(live_if(abs(vanishes ? 0.f : x) > 87.f) != 0, 0)) {  // near either end, the scale takes two factors
        floats y = exp_parts(vanishes ? 0.f : 89.f < x ? 89.f : x, n) + 1.f;
        return vanishes ? 0.f : y * (floats)(((n >> 1) + 127) << 23) * (floats)((n - (n >> 1) + 127) << 23);
    }
#endif
    return exp_above(x, -104.f);
}

/// faded
// exp(x) for x <= 0, as a weight beside 1. It stops short of the subnormals, which are slow to multiply.
INLINE floats faded(floats x) { return exp_above(x, -80.f); }

/// exp_doubles
INLINE doubles exp(doubles x) {
    doubles safe = x < -746. ? -746. : 710. < x ? 710. : x;
    doubles shifted = safe * 1.4426950408889634 + 0x1.8p52, whole = shifted - 0x1.8p52;
    longs n = (longs)shifted - 0x4338000000000000;
    doubles r = safe - whole * 0x1.62e42fee00000p-1 - whole * 0x1.a39ef35793c76p-33;
    doubles tail = polynomial(r, 1 / 6227020800., 1 / 479001600., 1 / 39916800., 1 / 3628800., 1 / 362880.,
                              1 / 40320., 1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 0.5);
    return (r * r * tail + r + 1.) * (doubles)(((n >> 1) + 1023) << 52) * (doubles)((n - (n >> 1) + 1023) << 52);
}

/// expm1_floats tanh_floats
INLINE floats expm1(floats x) {
    ints n;
    floats y = exp_parts(x < -20.f ? -20.f : 89.f < x ? 89.f : x, n), half_scale = (floats)((n + 126) << 23);
    return fma(half_scale, y, half_scale - 0.5f) * 2.f;
}

/// tanh_floats
INLINE floats tanh(floats x) {
    floats size = abs(x), grown = expm1(2.f * (10.f < size ? 10.f : size));
    return (floats)((ints)(grown / (grown + 2.f)) | ((ints)x & int(0x80000000)));
}

/// log_floats log1p_floats
// x = 2^n (1 + f), and log(1 + f) = 2 atanh(f / (2 + f)).
INLINE floats log(floats x) {
    ints tiny = x < 0x1p-126f, bits = (ints)(tiny ? x * 0x1p23f : x), n = (bits - 0x3f3504f3) >> 23;
    floats f = (floats)(bits - (n << 23)) - 1.f, s = f / (f + 2.f), z = s * s, whole = cast<float>(n + (tiny & -23));
    floats rest = z * polynomial(z, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f);
    floats y = fma(whole, splat(0.693145752f), fma(whole, splat(1.42860677e-06f), fma(s, rest - f, f)));
    return x > 0.f ? (x < INFINITY ? y : x) : x == 0.f ? splat(-INFINITY) : splat(NAN);
}

/// log_doubles
INLINE doubles log(doubles x) {
    longs tiny = x < 0x1p-1022, bits = (longs)(tiny ? x * 0x1p52 : x), n = (bits - 0x3fe6a09e667f3bcd) >> 52;
    doubles f = (doubles)(bits - (n << 52)) - 1., s = f / (f + 2.), z = s * s, whole = cast<double>(n + (tiny & -52));
    doubles rest = z * polynomial(z, 2 / 21., 2 / 19., 2 / 17., 2 / 15., 2 / 13., 2 / 11., 2 / 9., 2 / 7., 2 / 5., 2 / 3.);
    doubles y = whole * 0x1.62e42fee00000p-1 + (whole * 0x1.a39ef35793c76p-33 + (s * (rest - f) + f));
    return x > 0. ? (x < double(INFINITY) ? y : x) : x == 0. ? splat<double>(-INFINITY) : splat<double>(NAN);
}

/// log1p_floats
INLINE floats log1p(floats x) {
    floats sum = x + 1.f, y = log(sum);
    return abs(y) < INFINITY ? y + (x - (sum - 1.f)) / sum : y;  // puts back what the addition rounded away
}

/// erf_floats
INLINE floats erf(floats x) {
    floats size = abs(x);
    floats near = fma(x, polynomial(x * x, -0.00059994456f, 0.0049948394f, -0.026767727f, 0.112818465f,
                                    -0.37612498f, 0.12837915f), x);
    floats log_erfc = polynomial((4.f < size ? 4.f : size) - 1.f, -2.1161828e-05f, 0.00028708522f, -0.0020077294f,
                                 0.010043026f, -0.041562166f, -0.8431073f, -2.6389675f, -1.8496056f);
    ints n;
    floats fraction = exp_parts(log_erfc, n), scale = (floats)((n + 127) << 23);
    floats far = 1.f - fma(fraction, scale, scale);
    return size >= 0.92f ? (floats)((ints)far | ((ints)x & int(0x80000000))) : near;
}

/// sine
// sin(x + quarter_turns * pi / 2)
INLINE floats sine(floats x, int quarter_turns) {
    if (across(abs(x), maximum_of) < 1e7f) {
        doubles wide = cast<double>(x), whole = wide * 0.6366197723675814 + 0x1.8p52 - 0x1.8p52;
        floats r = cast<float>(wide - whole * 0x1.921fb54p0 - whole * 0x1.10b4611a62633p-30), z = r * r;
        ints turn = cast<int>(whole) + quarter_turns;
        floats odd = fma(r * z, polynomial(z, -0.00019514632f, 0.008332156f, -0.16666655f), r);
        floats even = polynomial(z, 2.4382722e-05f, -0.0013886673f, 0.04166662f, -0.5f, 1.f);
        return (floats)((ints)((turn & 1) != 0 ? even : odd) ^ (turn & 2) << 30);
    }
    for (int k = 0; k < W; ++k) x[k] = quarter_turns ? __builtin_cosf(x[k]) : __builtin_sinf(x[k]);
    return x;
}

/// sin_floats
INLINE floats sin(floats x) { return sine(x, 0); }

/// cos_floats
INLINE floats cos(floats x) { return sine(x, 1); }

/// pow_floats
INLINE floats pow(floats x, floats y) {
    // x = 2^n m. With the logarithm in double, the product keeps its last bits.
    if (across(x, minimum_of) >= 0x1p-126f && across(x + abs(y), maximum_of) < INFINITY) {
        ints n = ((ints)x - 0x3f3504f3) >> 23;
        doubles f = cast<double>((floats)((ints)x - (n << 23))) - 1., s = f / (f + 2.), z = s * s;
        doubles series = ((((z * (2 / 11.) + 2 / 9.) * z + 2 / 7.) * z + 2 / 5.) * z + 2 / 3.) * z + 2.;
        doubles power = (cast<double>(n) * 0.6931471805599453 + s * series) * cast<double>(y);
        floats high = cast<float>(power), result = exp(high);
        return abs(high) < 88.f ? fma(result, cast<float>(power - cast<double>(high)), result) : result;
    }
    for (int k = 0; k < W; ++k) x[k] = __builtin_powf(x[k], y[k]);
    return x;
}
