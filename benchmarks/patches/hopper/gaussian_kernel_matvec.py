"""Model-written. Points are scaled once, so that a pair costs seven multiply-adds and one power of two."""

kernels = load_cuda("""
constexpr int THREADS = 512, EACH = 8;
constexpr float SCALE = 0.8493218002880191f;  // sqrt(log2(e) / 2)

__device__ float exp2_approx(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
__device__ float3 point(const float* p) { return {p[0], p[1], p[2]}; }
__device__ float4 scaled(float3 p, float v) {
    return {__fmul_rn(p.x, SCALE), __fmul_rn(p.y, SCALE), __fmul_rn(p.z, SCALE), v};
}

extern "C" __global__ void __launch_bounds__(THREADS)
matvec(const float* x, const float* y, const float* v, float* out, int targets, int sources) {
    __shared__ float4 tiles[2][THREADS];
    const int lane = threadIdx.x % 32, first = (blockIdx.x * THREADS + threadIdx.x) / 32 * EACH;
    float3 next;
    float value, sums[EACH] = {};
    auto fetch = [&](int j) { next = point(y + 3 * min(j, sources - 1)), value = j < sources ? v[j] : 0; };
    fetch(threadIdx.x);
    float4 own[EACH];
    for (int i = 0; i < EACH; ++i) own[i] = scaled(point(x + 3 * min(first + i, targets - 1)), 0);
    for (int start = 0, turn = 0; start < sources; start += THREADS, turn ^= 1) {
        tiles[turn][threadIdx.x] = scaled(next, value);
        __syncthreads();
        fetch(start + THREADS + threadIdx.x);
        #pragma unroll
        for (int j = 0; j < THREADS; j += 32) {
            const float4 other = tiles[turn][j + lane];
            for (int i = 0; i < EACH; ++i) {
                const float a = other.x - own[i].x, b = other.y - own[i].y, c = other.z - own[i].z;
                sums[i] += exp2_approx(-fmaf(a, a, fmaf(b, b, c * c))) * other.w;
            }
        }
    }
    #pragma unroll
    for (int i = 0; i < EACH; ++i) {
        for (int gap = 16; gap; gap /= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], gap);
        if (lane == 0 && first + i < targets) out[first + i] = sums[i];
    }
}
""")


class ModelNew(Model):
    def forward(self, x, y, v):
        out = x.new_empty(count := x.shape[0])
        kernels.matvec(-(-count // 128), 512, x, y, v, out, count, v.numel())
        return out
