// Winograd's transforms, in paragraphs as in vector.h. winograd.py has those of the weights.

/// Winograd
// Along one dimension: Block + 2 inputs to as many points, and the points' products to Block outputs.
template <int Block> struct Winograd;
template <> struct Winograd<2> {
    static constexpr float gain[] = {0, 1, 1, 0}, most_cancelled = 85;
    static INLINE void forward(auto in, auto out) {
        const floats a = in(0), b = in(1), c = in(2), d = in(3);
        out(0) = a - c, out(1) = b + c, out(2) = c - b, out(3) = b - d;
    }
    static INLINE void back(auto in, auto out) {
        const floats b = in(1), c = in(2);
        out(0) = in(0) + b + c, out(1) = b - c - in(3);
    }
};
template <> struct Winograd<4> {
    static constexpr float Near = 0.625f, Far = 1.5f;
    static constexpr float gain[] = {1, 1, 1, Far * Far, Far * Far, 1}, most_cancelled = 1440 / W;
    static INLINE floats plus(floats sum, float factor, floats x) { return fma(splat(factor), x, sum); }
    static INLINE void forward(auto in, auto out) {
        constexpr float Near2 = Near * Near, Far2 = Far * Far;
        const floats b = in(1), c = in(2), d = in(3), e = in(4);
        const floats near_even = plus(e, -Far2, c), near_odd = plus(d, -Far2, b);
        const floats far_even = plus(e, -Near2, c), far_odd = plus(d, -Near2, b);
        out(0) = plus(near_even, -Near2, plus(c, -Far2, in(0)));
        out(1) = plus(near_even, Near, near_odd), out(2) = plus(near_even, -Near, near_odd);
        out(3) = plus(far_even, Far, far_odd), out(4) = plus(far_even, -Far, far_odd);
        out(5) = plus(plus(in(5), -Far2, d), -Near2, near_odd);
    }
    static INLINE void back(auto in, auto out) {
        const floats near_even = in(1) + in(2), near_odd = in(1) - in(2), far_even = in(3) + in(4), far_odd = in(3) - in(4);
        out(0) = in(0) + (near_even + far_even);
        out(1) = plus(Near * near_odd, Far, far_odd);
        out(2) = plus(Near * Near * near_even, Far * Far, far_even);
        out(3) = plus(plus(in(5), Near * Near * Near, near_odd), Far * Far * Far, far_odd);
    }
};
#define AT(expression) [&](int at) __attribute__((always_inline)) -> decltype(auto) { return (expression); }

/// to_points
// Transforms a patch, for one vector of channels. Its points lie Pitch apart.
template <int Block, long Pitch> INLINE void to_points(floats* points, auto patch) {
    constexpr int Size = Block + 2;
    floats half[Size][Size];
    unrolled<Size>(EACH(Y) { Winograd<Block>::forward([&](int x) __attribute__((always_inline)) { return patch(Y, x); }, AT(half[Y][at])); });
    unrolled<Size>(EACH(X) { Winograd<Block>::forward(AT(half[at][X]), AT(points[(at * Size + X) * Pitch])); });
}

/// from_points
// Gives a bit for each output that must be computed again: where something is not finite, or where a far larger
// neighbour has cancelled in every channel, so that its rounding would show.
template <int Block, long Pitch> INLINE unsigned from_points(floats (&outputs)[Block * Block], const floats* points) {
    using Transform = Winograd<Block>;
    constexpr int Size = Block + 2;
    floats half[Block][Size], size{};
    unrolled<Size>(EACH(X) {
        floats column{};
        unrolled<Size>(EACH(Y) { column = fma(abs(points[(Y * Size + X) * Pitch]), splat(Transform::gain[Y]), column); });
        size = fma(column, splat(Transform::gain[X]), size);
        Transform::back(AT(points[(at * Size + X) * Pitch]), AT(half[at][X]));
    });
    unrolled<Block>(EACH(Y) { Transform::back(AT(half[Y][at]), AT(outputs[Y * Block + at])); });
    if (live_if(size < 1e37f) != every_lane) return ~0u;
    if (!live_if(size > 0.f)) return 0;
    const floats least = size * (1 / Transform::most_cancelled);
    unsigned recompute = 0;
    unrolled<Block * Block>(EACH(At) { recompute |= !live_if(abs(outputs[At]) > least) << At; });
    return recompute;
}
