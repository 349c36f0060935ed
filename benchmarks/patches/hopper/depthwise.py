"""Model-written, for both depthwise tasks. Each row of a filter is a banded Toeplitz matrix, on the tensor cores."""

kernels = load_cuda("""
#include <cuda_bf16.h>
typedef __nv_bfloat16 bf16;
constexpr int SIDE = 56, ROWS = SIDE / 8, IMAGES = 2, THREADS = 128;

__device__ void multiply(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%4}, {%7,%8}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(b0), "r"(b1));
}

// A warp makes 16 columns of two images. The eight columns of a product are image rows that lie ROWS apart, so the
// next row of the filter needs only one new fragment.
template <int K, class Finish>
__device__ void convolve(const bf16* x, const bf16* filter, bf16* out, int batch, int channels, Finish finish) {
    constexpr int HALF = K / 2, LEFT = (HALF + 7) / 8 * 8, STEPS = 1 + LEFT / 8, PITCH = 64 + 2 * LEFT + 8;
    constexpr int HEIGHT = SIDE + K - 1, TAPS = 16 * STEPS + 16, VECTORS = SIDE * ROWS;
    constexpr int LOADS = (VECTORS + THREADS - 1) / THREADS;
    __shared__ __align__(16) bf16 padded[IMAGES][HEIGHT][PITCH];
    __shared__ unsigned pairs[K][TAPS];
    const int channel = blockIdx.x % channels, first = blockIdx.x / channels * IMAGES;
    const int column = threadIdx.x / 32 * 16, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    auto plane = [&](int image) { return ((long long)min(first + image, batch - 1) * channels + channel) * SIDE * SIDE; };
    filter += channel * K * K;

    uint4 loaded[IMAGES][LOADS];
    for (int image = 0; image < IMAGES; ++image)
        for (int i = 0; i < LOADS; ++i)
            loaded[image][i] = ((const uint4*)(x + plane(image)))[min(i * THREADS + (int)threadIdx.x, VECTORS - 1)];
    #pragma unroll
    for (int i = 0; i < (K * TAPS + THREADS - 1) / THREADS; ++i) {
        const int at = i * THREADS + threadIdx.x, row = at / TAPS, tap = at % TAPS - 16 - LEFT + HALF;
        auto bits = [&](unsigned j) { return row < K && j < K ? (unsigned)((const uint16_t*)filter)[row * K + j] : 0; };
        const unsigned pair = bits(tap) | bits(tap + 1) << 16;
        if (row < K) pairs[row][at % TAPS] = pair;
    }
    for (int at = threadIdx.x; at < sizeof padded / 16; at += THREADS) ((uint4*)padded)[at] = {};
    __syncthreads();
    for (int image = 0; image < IMAGES; ++image)
        for (int i = 0; i < LOADS; ++i)
            if (const int at = i * THREADS + threadIdx.x; at < VECTORS)
                *(uint4*)&padded[image][HALF + at / ROWS][LEFT + at % ROWS * 8] = loaded[image][i];
    __syncthreads();

    float sums[IMAGES][ROWS][4] = {};
    #pragma unroll 1
    for (int step = 0; step < 16 * STEPS; step += 16) {
        if (column + step + 16 <= LEFT || column + step >= LEFT + SIDE) continue;  // all padding
        unsigned window[IMAGES][K + ROWS - 1][2];
        #pragma unroll
        for (int row = 1 - ROWS; row < K; ++row) {
            for (int image = 0; image < IMAGES; ++image)
                for (int half = 0; half < 2; ++half)
                    window[image][row + ROWS - 1][half] =
                        *(unsigned*)&padded[image][ROWS * g + row + ROWS - 1][column + step + 8 * half + 2 * t];
            if (row < 0) continue;
            const unsigned* taps = &pairs[row][16 + step + 2 * t - g];
            const unsigned a0 = taps[0], a1 = taps[-8], a2 = taps[8];
            for (int image = 0; image < IMAGES; ++image)
                for (int i = 0; i < ROWS; ++i)
                    multiply(sums[image][i], a0, a1, a2, window[image][row + i][0], window[image][row + i][1]);
        }
    }
    __syncthreads();

    float check = 0;
    #pragma unroll
    for (int at = 0; at < IMAGES * ROWS * 4; ++at) {
        const int image = at / (4 * ROWS), i = at / 4 % ROWS, e = at % 4;
        check += 0 * sums[image][i][e];
        padded[image][ROWS * (2 * t + e % 2) + i][column + g + e / 2 * 8] = finish(sums[image][i][e]);
    }
    // The band's zeros would spread a NaN or an infinity along its row, so such images are done tap by tap.
    if (__syncthreads_or(check != 0)) {
        #pragma unroll 1
        for (int at = threadIdx.x; at < IMAGES * SIDE * SIDE; at += THREADS) {
            const int image = at / (SIDE * SIDE), y = at / SIDE % SIDE, z = at % SIDE;
            float sum = 0;
            #pragma unroll 1
            for (int tap = 0; tap < K * K; ++tap)
                if (const unsigned v = y + tap / K - HALF, w = z + tap % K - HALF; v < SIDE && w < SIDE)
                    sum += float(x[plane(image) + v * SIDE + w]) * float(filter[tap]);
            padded[image][y][z] = finish(sum);
        }
        __syncthreads();
    }
    for (int image = 0; image < IMAGES; ++image)
        for (int i = 0; i < LOADS; ++i)
            if (const int at = i * THREADS + threadIdx.x; at < VECTORS && first + image < batch)
                ((uint4*)(out + plane(image)))[at] = *(uint4*)&padded[image][at / ROWS][at % ROWS * 8];
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
with_bias(const bf16* x, const bf16* filter, const bf16* bias, bf16* out, int batch, int channels) {
    const float shift = bias[blockIdx.x % channels];
    convolve<31>(x, filter, out, batch, channels, [=](float sum) { return sum + shift; });
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
with_norm(const bf16* x, const bf16* filter, const bf16* mean, const bf16* variance, const bf16* gain, const bf16* bias,
          bf16* out, int batch, int channels, float epsilon) {
    const int channel = blockIdx.x % channels;
    const float scale = float(gain[channel]) * rsqrtf(float(variance[channel]) + epsilon);
    const float centre = mean[channel], shift = bias[channel];
    convolve<13>(x, filter, out, batch, channels, [=](float sum) {
        const float normal = (sum - centre) * scale + shift;
        return normal < 0 ? 0 : normal;
    });
}
""")


class ModelNew(Model):
    def forward(self, x):
        out, (batch, channels, _, _), weight = torch.empty_like(x), x.shape, self.filter.weight
        blocks = (batch + 1) // 2 * channels
        if norm := self._modules.get("norm"):
            statistics = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
            kernels.with_norm(blocks, 128, x, weight, *statistics, out, batch, channels, norm.eps)
        else:
            kernels.with_bias(blocks, 128, x, weight, self.filter.bias, out, batch, channels)
        return out
