"""Model-written. A block does a row's whole convolution in shared memory, as a product of polynomials modulo x^N - i.

That product's real part is the causal convolution, so nothing is padded and no pass reorders the spectrum.
"""

import functools

import torch

kernels = load_cuda("""
constexpr int N = 8192, THREADS = 256, FIRST = N / THREADS;

__device__ float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
__device__ int padded(int at) { return at + at / 16; }

// Node n splits a polynomial modulo x^2m - w^2 into nodes 2n and 2n + 1, modulo x^m - w and x^m + w.
// Siblings' roots differ by a factor of i, so the table has only the even nodes'.
template <int Count, bool Inverse> __device__ void butterflies(float2 (&v)[Count], const float2* roots, int node) {
    constexpr int LEVELS = Count == 32 ? 5 : 4;
    #pragma unroll
    for (int turn = 0; turn < LEVELS; ++turn) {
        const int level = Inverse ? LEVELS - 1 - turn : turn, gap = Count / 2 >> level;
        #pragma unroll
        for (int pair = 0; pair < Count / 2; ++pair) {
            const int part = pair / gap;
            float2 w = __ldg(roots + (level ? (node << level - 1) + part / 2 : node / 2));
            if (level ? part % 2 : node % 2) w = {-w.y, w.x};
            float2 &a = v[pair + part * gap], &b = v[pair + part * gap + gap];
            if (Inverse) {
                const float2 difference = {a.x - b.x, a.y - b.y};
                a = {a.x + b.x, a.y + b.y}, b = times(difference, {w.x, -w.y});
            } else {
                const float2 sum = {fmaf(b.x, w.x, fmaf(-b.y, w.y, a.x)), fmaf(b.x, w.y, fmaf(b.y, w.x, a.y))};
                b = {fmaf(2, a.x, -sum.x), fmaf(2, a.y, -sum.y)}, a = sum;
            }
        }
    }
}

// Runs of 16 frequencies go to `visit`. With `Back`, what it leaves is transformed back as far as the first pass.
template <bool Back, class Visit> __device__ void transform(const float* row, float2* tile, const float2* roots, Visit visit) {
    float2 wide[FIRST];
    for (int j = 0; j < FIRST; ++j) wide[j] = {row[threadIdx.x + THREADS * j], 0};
    butterflies<FIRST, false>(wide, roots, 1);
    for (int j = 0; j < FIRST; ++j) tile[padded(threadIdx.x) + padded(THREADS) * j] = wide[j];
    __syncthreads();
    #pragma unroll 1
    for (int run = threadIdx.x; run < N / 16; run += THREADS) {
        float2 v[16], *column = tile + run / 16 * padded(256) + run % 16, *line = tile + 17 * run;
        for (int j = 0; j < 16; ++j) v[j] = column[17 * j];
        butterflies<16, false>(v, roots, FIRST + run / 16);
        for (int j = 0; j < 16; ++j) column[17 * j] = v[j];
        __syncwarp();
        for (int j = 0; j < 16; ++j) v[j] = line[j];
        butterflies<16, false>(v, roots, N / 16 + run);
        for (int j = 0; j < 16; ++j) visit(v[j], j * (N / 16) + run);
        if (!Back) continue;
        butterflies<16, true>(v, roots, N / 16 + run);
        for (int j = 0; j < 16; ++j) line[j] = v[j];
        __syncwarp();
        for (int j = 0; j < 16; ++j) v[j] = column[17 * j];
        butterflies<16, true>(v, roots, FIRST + run / 16);
        for (int j = 0; j < 16; ++j) column[17 * j] = v[j];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) analyse(const float* filter, const float2* roots, float2* spectra) {
    extern __shared__ float2 tile[];
    const long long start = (long long)blockIdx.x * N;
    transform<false>(filter + start, tile, roots, [&](float2 v, int at) { spectra[start + at] = {v.x / N, v.y / N}; });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
convolve(const float* __restrict__ x, const float* __restrict__ gate, const float* __restrict__ skip,
         const float2* roots, const float2* spectra, float* __restrict__ out, int batch, int channels) {
    extern __shared__ float2 tile[];
    const int channel = channels - 1 - blockIdx.x / batch;  // the last spectra are still in the cache
    const long long start = ((long long)(blockIdx.x % batch) * channels + channel) * N;
    spectra += (long long)channel * N;
    transform<true>(x + start, tile, roots, [&](float2& v, int at) { v = times(v, __ldg(spectra + at)); });
    __syncthreads();
    float2 wide[FIRST];
    for (int j = 0; j < FIRST; ++j) wide[j] = tile[padded(threadIdx.x) + padded(THREADS) * j];
    butterflies<FIRST, true>(wide, roots, 1);
    for (int j = 0; j < FIRST; ++j) {
        const long long at = start + threadIdx.x + THREADS * j;
        out[at] = (wide[j].x + __ldcs(x + at) * skip[channel]) * __ldcs(gate + at);
    }
}
""")


@functools.cache
def roots_for(count, device):
    angles = [-torch.pi / 4, torch.pi / 4]  # node 0 is the sibling that node 1 would have
    for node in range(2, count):
        angles.append((angles[node // 2] + node % 2 * torch.pi) / 2)
    even = torch.tensor(angles[::2], dtype=torch.float64)
    return torch.stack([even.cos(), even.sin()], -1).to(device, torch.float32)


class ModelNew(Model):
    def forward(self, x, gate):
        batch, channels, count = x.shape
        roots, shared = roots_for(count, x.device), count // 16 * 17 * 8
        spectra, out = x.new_empty(channels, count, 2), torch.empty_like(x)
        kernels.analyse(channels, 256, self.filter, roots, spectra, shared=shared)
        kernels.convolve(batch * channels, 256, x, gate, self.skip, roots, spectra, out, batch, channels, shared=shared)
        return out
