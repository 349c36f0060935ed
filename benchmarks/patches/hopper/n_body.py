"""Model-written. Each warp keeps a few bodies in registers, and its lanes share out the sources."""

kernels = load_cuda("""
constexpr int THREADS = 512, EACH = 4;

__device__ float rsqrt_approx(float x) { asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

extern "C" __global__ void __launch_bounds__(THREADS) pull(const float* position, const float* mass, float* out, int n) {
    __shared__ float4 tiles[2][THREADS];
    const int lane = threadIdx.x % 32, first = (blockIdx.x * THREADS + threadIdx.x) / 32 * EACH;
    auto body = [&](int j) {
        return j < n ? make_float4(position[3 * j], position[3 * j + 1], position[3 * j + 2], mass[j]) : float4{};
    };
    float4 own[EACH], next = body(threadIdx.x);
    float sums[EACH][3] = {};
    for (int i = 0; i < EACH; ++i) own[i] = body(first + i);
    for (int start = 0, turn = 0; start < n; start += THREADS, turn ^= 1) {
        tiles[turn][threadIdx.x] = next;
        __syncthreads();
        next = body(start + THREADS + threadIdx.x);
        #pragma unroll
        for (int j = 0; j < THREADS; j += 32) {
            const float4 other = tiles[turn][j + lane];
            for (int i = 0; i < EACH; ++i) {
                const float x = other.x - own[i].x, y = other.y - own[i].y, z = other.z - own[i].z;
                const float closeness = rsqrt_approx(fmaf(x, x, fmaf(y, y, fmaf(z, z, 0.01f))));
                const float weight = other.w * (closeness * closeness * closeness);
                sums[i][0] += x * weight, sums[i][1] += y * weight, sums[i][2] += z * weight;
            }
        }
    }
    #pragma unroll
    for (int at = 0; at < 3 * EACH; ++at) {
        float sum = sums[at / 3][at % 3];
        for (int gap = 16; gap; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
        if (lane == 0 && first + at / 3 < n) out[3 * first + at] = sum;
    }
}
""")


class ModelNew(Model):
    def forward(self, position, mass):
        out, count = torch.empty_like(position), mass.numel()
        kernels.pull(-(-count // 64), 512, position, mass, out, count)
        return out
