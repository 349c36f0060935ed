// The inner loops of depthwise convolutions, in paragraphs as in vector.h.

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
