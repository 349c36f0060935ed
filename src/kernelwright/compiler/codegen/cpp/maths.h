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

/// exp_floats erfc_floats cosh_floats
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

/// wide_exp_parts
INLINE doubles wide_exp_parts(doubles x, longs& n) {
    doubles shifted = x * 1.4426950408889634 + 0x1.8p52, whole = shifted - 0x1.8p52;
    n = (longs)shifted - 0x4338000000000000;
    doubles r = x - whole * 0x1.62e42fee00000p-1 - whole * 0x1.a39ef35793c76p-33;
    doubles tail = polynomial(r, 1 / 6227020800., 1 / 479001600., 1 / 39916800., 1 / 3628800., 1 / 362880.,
                              1 / 40320., 1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 0.5);
    return r * r * tail + r;
}

/// exp_doubles
INLINE doubles exp(doubles x) {
    longs n;
    doubles y = wide_exp_parts(x < -746. ? -746. : 710. < x ? 710. : x, n) + 1.;
    return y * (doubles)(((n >> 1) + 1023) << 52) * (doubles)((n - (n >> 1) + 1023) << 52);
}

/// exp2_floats
INLINE floats exp2(floats x) {
    x = x < -152.f ? -152.f : 129.f < x ? 129.f : x;
    floats shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);
    ints n = (ints)shifted - 0x4b400000;
    floats y = polynomial(r, 1.5252734e-05f, 0.0001540353f, 0.0013333558f, 0.009618129f, 0.05550411f, 0.2402265f, 0.6931472f, 1.f);
    return y * (floats)(((n >> 1) + 127) << 23) * (floats)((n - (n >> 1) + 127) << 23);
}

/// expm1_doubles tanh_doubles
INLINE doubles expm1(doubles x) {
    longs n;
    doubles y = wide_exp_parts(x < -40. ? -40. : 710. < x ? 710. : x, n), half_scale = (doubles)((n + 1022) << 52);
    return x == 0. ? x : (half_scale * y + (half_scale - 0.5)) * 2.;
}

/// tanh_doubles
INLINE doubles tanh(doubles x) {
    doubles size = abs(x), grown = expm1(2. * (20. < size ? 20. : size));
    return (doubles)((longs)(grown / (grown + 2.)) | ((longs)x & 1L << 63));
}

/// growth
// expm1, but for the sign of zero.
INLINE floats growth(floats x) {
    ints n;
    floats y = exp_parts(x < -20.f ? -20.f : 89.f < x ? 89.f : x, n), half_scale = (floats)((n + 126) << 23);
    return fma(half_scale, y, half_scale - 0.5f) * 2.f;
}

/// expm1_floats
INLINE floats expm1(floats x) { return x == 0.f ? x : growth(x); }

/// tanh_floats
INLINE floats tanh(floats x) {
    floats size = abs(x), grown = growth(2.f * (10.f < size ? 10.f : size));
    return (floats)((ints)(grown / (grown + 2.f)) | ((ints)x & int(0x80000000)));
}

/// logarithm_by
// x = 2^n (1 + f), and log(1 + f) = 2 atanh(f / (2 + f)). `join` takes n and that.
INLINE floats logarithm_by(floats x, auto join) {
    ints tiny = x < 0x1p-126f, bits = (ints)(tiny ? x * 0x1p23f : x), n = (bits - 0x3f3504f3) >> 23;
    floats f = (floats)(bits - (n << 23)) - 1.f, s = f / (f + 2.f), z = s * s, whole = cast<float>(n + (tiny & -23));
    floats rest = z * polynomial(z, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f);
    floats y = join(whole, fma(s, rest - f, f));
    return x > 0.f ? (x < INFINITY ? y : x) : x == 0.f ? splat(-INFINITY) : splat(NAN);
}

/// log_floats log1p_floats asinh_floats acosh_floats atanh_floats lgamma_floats
INLINE floats log(floats x) {
    return logarithm_by(x, [](floats n, floats y) { return fma(n, splat(0.693145752f), fma(n, splat(1.42860677e-06f), y)); });
}

/// log2_floats
INLINE floats log2(floats x) { return logarithm_by(x, [](floats n, floats y) { return fma(y, splat(1.44269504f), n); }); }

/// log10_floats
// The first product is exact, so that a power of ten rounds to a whole number.
INLINE floats log10(floats x) {
    return logarithm_by(x, [](floats n, floats y) { return fma(n, splat(0.301025391f), fma(y, splat(0.434294482f), n * 4.60503898e-06f)); });
}

/// log_doubles log1p_doubles
INLINE doubles log(doubles x) {
    longs tiny = x < 0x1p-1022, bits = (longs)(tiny ? x * 0x1p52 : x), n = (bits - 0x3fe6a09e667f3bcd) >> 52;
    doubles f = (doubles)(bits - (n << 52)) - 1., s = f / (f + 2.), z = s * s, whole = cast<double>(n + (tiny & -52));
    doubles rest = z * polynomial(z, 2 / 21., 2 / 19., 2 / 17., 2 / 15., 2 / 13., 2 / 11., 2 / 9., 2 / 7., 2 / 5., 2 / 3.);
    doubles y = whole * 0x1.62e42fee00000p-1 + (whole * 0x1.a39ef35793c76p-33 + (s * (rest - f) + f));
    return x > 0. ? (x < double(INFINITY) ? y : x) : x == 0. ? splat<double>(-INFINITY) : splat<double>(NAN);
}

/// log1p_floats asinh_floats acosh_floats atanh_floats
INLINE floats log1p(floats x) {
    floats sum = x + 1.f, y = log(sum);
    return x == 0.f ? x : abs(y) < INFINITY ? y + (x - (sum - 1.f)) / sum : y;  // puts back what the addition rounded away
}

/// log1p_doubles
INLINE doubles log1p(doubles x) {
    doubles sum = x + 1., y = log(sum);
    return x == 0. ? x : abs(y) < double(INFINITY) ? y + (x - (sum - 1.)) / sum : y;
}

/// signed_as copysign_floats
INLINE floats signed_as(floats size, floats x) { return (floats)((ints)abs(size) | ((ints)x & int(0x80000000))); }
INLINE floats copysign(floats size, floats x) { return signed_as(size, x); }

/// one_of_eight
// Each lane takes the entry that its lowest bits name. The table is padded to the widest vector.
INLINE floats one_of_eight(const float (&table)[16], ints at) {
    if constexpr (W >= 8) return permuted(load(table), at);
    else return (at & 4) == 0 ? permuted(load(table), at) : permuted(load(table + 4), at);
}

/// erf_floats
// Each column is a polynomial round one multiple of 17/32. Where the last one ends, erf has rounded to 1.
INLINE floats erf(floats x) {
    alignas(64) static constexpr float powers[7][16] = {
        {-0.042972006f, -0.04755219f, 0.009557491f, 0.01569849f, -0.002383891f, -0.0009902469f, 0.00016154285f, -0.0012479582f},
        {0.13364813f, -0.0009983095f, -0.06476438f, -0.005640043f, 0.012334801f, 0.0038608047f, 0.00044355364f, 9.3404815e-06f},
        {-0.0042297887f, 0.18346786f, 0.04803206f, -0.0491749f, -0.026278432f, -0.004910158f, -0.00045822797f, 0.00013969664f},
        {-0.3757556f, -0.12356989f, 0.15294094f, 0.12104639f, 0.033040047f, 0.004252785f, 0.000280874f, 1.0192254e-05f},
        {-1.1621428e-05f, -0.4520479f, -0.38771096f, -0.14182366f, -0.026226964f, -0.002581755f, -0.00013756519f, -9.3160725e-06f},
        {1.1283792f, 0.8509142f, 0.36490333f, 0.088987604f, 0.01234082f, 0.0009732381f, 4.3647087e-05f, 1.1131474e-06f},
        {0.f, 0.54752845f, 0.8670583f, 0.9757977f, 0.997346f, 0.9998277f, 0.99999344f, 0.9999999f},
    };
    floats size = 3.98f < abs(x) ? 3.98f : abs(x), piece = fma(size, splat(32 / 17.f), splat(0x1.8p23f));
    floats off = fma(piece - 0x1.8p23f, splat(-17 / 32.f), size), y = one_of_eight(powers[0], (ints)piece);
#pragma GCC unroll 6
    for (int k = 1; k < 7; ++k) y = fma(y, off, one_of_eight(powers[k], (ints)piece));
    return signed_as(y, x);
}

/// erfc_floats
// erfc(a) = exp(-a^2) t P(t), where t = 2 / (2 + a). The leading half of a's digits has an exact square.
INLINE floats erfc(floats x) {
    floats size = 10.2f < abs(x) ? 10.2f : abs(x), head = (floats)((ints)size & -4096), t = 2.f / (2.f + size);
    floats y = t * polynomial(t - 0.5f, 0.011684506f, -0.06749136f, 0.04651035f, 0.09732268f, -0.102960736f,
                              -0.1720191f, 0.14574337f, 0.558943f, 0.6871609f, 0.51079136f);
    y = y * exp((head - size) * (head + size)) * exp(-head * head);
    return x < 0.f ? 2.f - y : y;
}

/// everywhere
INLINE bool everywhere(ints condition) { return live_if(condition) == every_lane; }

/// by_lane
// The C library takes the rare arguments that a formula does not cover.
template <class V> __attribute__((noinline)) V by_lane(V x, auto function) {
    for (int k = 0; k < W; ++k) x[k] = function(x[k], k);
    return x;
}

/// square_root sqrt_floats rsqrt_floats
INLINE floats square_root(floats x) {
#if (defined(__AVX512F__) && W == 16) || (defined(__AVX2__) && W == 8)
    asm("vsqrtps %0, %0" : "+v"(x));
#else
    _Pragma("omp simd") for (int k = 0; k < W; ++k) x[k] = __builtin_sqrtf(x[k]);
#endif
    return x;
}
INLINE floats sqrt(floats x) { return square_root(x); }
INLINE floats rsqrt(floats x) { return 1.f / square_root(x); }

/// hypot_floats
INLINE floats hypot(floats x, floats y) {
    floats squares = fma(x, x, y * y);
    if (everywhere((squares < INFINITY) & ((squares > 0x1p-100f) | ((x == 0.f) & (y == 0.f))))) return square_root(squares);
    return by_lane(x, [y](float each, int k) { return __builtin_hypotf(each, y[k]); });
}

/// hypot_doubles
INLINE doubles hypot(doubles x, doubles y) {
    doubles squares = x * x + y * y;
    if (!everywhere(cast<int>((squares < 1e308) & ((squares > 1e-280) | ((x == 0.) & (y == 0.))))))
        return by_lane(x, [y](double each, int k) { return __builtin_hypot(each, y[k]); });
    _Pragma("omp simd") for (int k = 0; k < W; ++k) x[k] = __builtin_sqrt(squares[k]);
    return x;
}

/// fmod_floats
// In double, a quotient of under 24 bits is cut at the right whole number, and its product is exact.
INLINE floats fmod(floats x, floats y) {
    if (!everywhere((abs(x) * 0x1p-23f < abs(y)) & (abs(y) < INFINITY)))
        return by_lane(x, [y](float each, int k) { return __builtin_fmodf(each, y[k]); });
    doubles wide = cast<double>(x), divisor = cast<double>(y);
    return signed_as(cast<float>(wide - cast<double>(cast<int>(wide / divisor)) * divisor), x);
}

/// sine
// sin(x + shift * pi) for a shift of 0 or 1/2, from x = (n - shift) pi + r.
INLINE floats sine(floats x, float shift) {
    floats n, r;
#if (defined(__AVX512F__) && W == 16) || (defined(__FMA__) && W <= 8) || defined(__aarch64__)
    if (__builtin_expect(everywhere(abs(x) < 16384.f), 1)) {  // needs an fma that rounds once
        n = fma(x, splat(0.318309886f), splat(shift)) + 0x1.8p23f;
        floats turns = 0x1.8p23f - n + shift;
        r = fma(turns, splat(-0x1.ee59dap-49f), fma(turns, splat(-0x1.777a5cp-24f), fma(turns, splat(0x1.921fb6p1f), x)));
    } else
#endif
    if (everywhere(abs(x) < 1e7f)) {
        doubles wide = cast<double>(x), whole = wide * 0.3183098861837907 + double(shift) + 0x1.8p52 - 0x1.8p52;
        n = cast<float>(whole) + 0x1.8p23f, whole -= double(shift);
        r = cast<float>(wide - whole * 0x1.921fb54p1 - whole * 0x1.10b4611a62633p-29);
    } else return by_lane(x, [shift](float each, int) { return shift ? __builtin_cosf(each) : __builtin_sinf(each); });
    floats z = r * r, y = fma(r * z, polynomial(z, 2.6040234e-06f, -0.00019808847f, 0.008333056f, -0.1666666f), r);
    y = 1.f < y ? 1.f : y;
    return (floats)((ints)(y < -1.f ? -1.f : y) ^ (ints)n << 31);
}

/// sin_doubles cos_doubles
INLINE doubles wave(doubles x, double shift) {
    if (!everywhere(cast<int>(abs(x) < 1e6)))
        return by_lane(x, [shift](double each, int) { return shift ? __builtin_cos(each) : __builtin_sin(each); });
    doubles n = x * 0.3183098861837907 + shift + 0x1.8p52, turns = n - 0x1.8p52 - shift;
    doubles r = x - turns * 0x1.921fb5440p+1 - turns * 0x1.0b4611a60p-33 - turns * 0x1.3198a2e037073p-68, z = r * r;
    doubles y = r - r * z * polynomial(z, -1 / 51090942171709440000., 1 / 121645100408832000., -1 / 355687428096000.,
        1 / 1307674368000., -1 / 6227020800., 1 / 39916800., -1 / 362880., 1 / 5040., -1 / 120., 1 / 6.);
    y = 1. < y ? 1. : y;
    return (doubles)((longs)(y < -1. ? -1. : y) ^ (longs)n << 63);
}
INLINE doubles sin(doubles x) { return x == 0. ? x : wave(x, 0.); }
INLINE doubles cos(doubles x) { return wave(x, 0.5); }

/// sin_floats
INLINE floats sin(floats x) { return x == 0.f ? x : sine(x, 0.f); }

/// cos_floats
INLINE floats cos(floats x) { return sine(x, 0.5f); }

/// tan_floats
INLINE floats tan(floats x) { return x == 0.f ? x : sine(x, 0.f) / sine(x, 0.5f); }

/// bearing atan2_floats
// The angle of the point (x, y): that of the nearest axis, and the arctangent of a ratio up to 1.
INLINE floats bearing(floats y, floats x) {
    ints is_steep = abs(x) < abs(y);
    floats low = is_steep ? abs(x) : abs(y), high = is_steep ? abs(y) : abs(x);
    floats t = low == high ? (high == 0.f ? high : splat(1.f)) : low / high, z = t * t;
    floats angle = fma(t * z, polynomial(z, 0.002920646f, -0.016367745f, 0.043211564f, -0.075521894f, 0.106659934f,
                                         -0.14211053f, 0.19993773f, -0.33333153f), t);
    angle = is_steep ? 1.57079633f - angle : angle;
    return signed_as((ints)x < 0 ? 3.14159265f - angle : angle, y);
}
INLINE floats atan2(floats y, floats x) { return bearing(y, x); }

/// atan_floats
INLINE floats atan(floats x) { return bearing(x, splat(1.f)); }

/// asin_floats
INLINE floats asin(floats x) { return bearing(x, square_root((1.f - x) * (1.f + x))); }

/// acos_floats
INLINE floats acos(floats x) { return bearing(square_root((1.f - x) * (1.f + x)), x); }

/// sinh_floats
INLINE floats sinh(floats x) {
    if (!everywhere(abs(x) < 88.f)) return by_lane(x, [](float each, int) { return __builtin_sinhf(each); });
    floats grown = growth(abs(x));
    return signed_as((grown + grown / (grown + 1.f)) * 0.5f, x);
}

/// cosh_floats
INLINE floats cosh(floats x) {
    if (!everywhere(abs(x) < 87.f)) return by_lane(x, [](float each, int) { return __builtin_coshf(each); });
    floats grown = exp(abs(x));
    return grown * 0.5f + 0.5f / grown;
}

/// asinh_floats
INLINE floats asinh(floats x) {
    if (!everywhere(abs(x) < 1e18f)) return by_lane(x, [](float each, int) { return __builtin_asinhf(each); });
    return signed_as(log1p(abs(x) + x * x / (1.f + square_root(fma(x, x, splat(1.f))))), x);
}

/// acosh_floats
INLINE floats acosh(floats x) {
    if (!everywhere((x >= 1.f) & (x < 1e18f))) return by_lane(x, [](float each, int) { return __builtin_acoshf(each); });
    return log1p(x - 1.f + square_root((x - 1.f) * (x + 1.f)));
}

/// atanh_floats
INLINE floats atanh(floats x) { return signed_as(log1p(2.f * abs(x) / (1.f - abs(x))) * 0.5f, x); }

/// lgamma_floats
// Stirling's series from 8 on. Below that, whole steps lead to [1, 3], where a polynomial has its two zeros.
INLINE floats lgamma(floats x) {
    if (!everywhere((x > 0.f) & (x < 1e30f))) return by_lane(x, [](float each, int) { return __builtin_lgammaf(each); });
    floats y = x, factors = splat(1.f), inverse = 1.f / x;
    for (int step = 0; step < 5; ++step) factors = y > 3.f ? factors * (y - 1.f) : factors, y = y > 3.f ? y - 1.f : y;
    floats logarithm = log((x < 1.f) | (x >= 8.f) ? x : factors), t = x < 1.f ? x - 1.f : y - 2.f;
    floats curve = (x < 1.f ? x : y - 1.f) * t * polynomial(t, -3.8744536e-05f, 7.819374e-05f, -5.239297e-05f,
        0.00013058734f, -0.00042559544f, 0.0009443359f, -0.0021020523f, 0.004991547f, -0.012384976f, 0.032965627f,
        -0.10031727f, 0.42278433f);
    floats series = fma(inverse, polynomial(inverse * inverse, 1 / 1260.f, -1 / 360.f, 1 / 12.f), splat(0.418938533f));
    return x >= 8.f ? fma(x - 0.5f, logarithm - 1.f, series) : x < 1.f ? curve - logarithm : curve + logarithm;
}

/// pow_floats
INLINE floats pow(floats x, floats y) {
    // x = 2^n m. It is rounded once, from double, so a power that a float can hold is exact.
    if (everywhere((x >= 0x1p-126f) & (x + abs(y) < INFINITY))) {
        ints n = ((ints)x - 0x3f3504f3) >> 23;
        doubles f = cast<double>((floats)((ints)x - (n << 23))) - 1., s = f / (f + 2.), z = s * s;
        doubles series = ((((z * (2 / 11.) + 2 / 9.) * z + 2 / 7.) * z + 2 / 5.) * z + 2 / 3.) * z + 2.;
        doubles power = (cast<double>(n) + s * series * 1.4426950408889634) * cast<double>(y);
        if (everywhere(abs(cast<float>(power)) < 1000.f)) {
            doubles shifted = power + 0x1.8p52, r = (power - (shifted - 0x1.8p52)) * 0.6931471805599453, q = r * r;
            doubles even = (((q * (1 / 40320.) + 1 / 720.) * q + 1 / 24.) * q + 0.5) * q + 1.;
            doubles odd = ((q * (1 / 5040.) + 1 / 120.) * q + 1 / 6.) * q + 1.;
            return cast<float>((doubles)((longs)(even + r * odd) + ((longs)shifted << 52)));
        }
    }
    return by_lane(x, [y](float each, int k) { return __builtin_powf(each, y[k]); });
}
