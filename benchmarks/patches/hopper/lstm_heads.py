"""Model-written. A block runs one head of one sequence, with the head's matrix in its registers."""

kernels = load_cuda("""
#include <cuda_bf16.h>
constexpr int DIM = 64, PART = DIM / 4;
constexpr int AHEAD = 8;  // tune: 4, 8

__device__ float tanh_approx(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }

// Four lanes serve a unit. Each sums a quarter of the terms of all four gates, and ends with the whole of one.
extern "C" __global__ void __launch_bounds__(4 * DIM, 2)
recur(const __nv_bfloat16* __restrict__ gates, const __nv_bfloat16* __restrict__ recurrent, __nv_bfloat16* out,
      int steps, int batch) {
    __shared__ float4 hidden[2][DIM / 4];
    const int unit = threadIdx.x / 4, own = threadIdx.x % 4;
    const long long stride = gridDim.x * DIM;
    recurrent += blockIdx.x / batch * 4 * DIM * DIM + unit;
    gates += (blockIdx.x * 4 + own) * DIM + unit, out += blockIdx.x * DIM + unit;
    __nv_bfloat16 given[AHEAD];
    for (int i = 0; i < AHEAD; ++i) given[i] = gates[4 * stride * min(i, steps - 1)];
    float weights[4][PART], cell = 0;
    #pragma unroll
    for (int k = 0; k < PART; ++k)
        for (int gate = 0; gate < 4; ++gate)
            weights[gate][k] = recurrent[((k / 4 * 16 + own * 4 + k % 4) * 4 + (gate ^ own)) * DIM];
    if (own == 0) ((float*)hidden[0])[unit] = 0;
    for (int start = 0; start < steps; start += AHEAD) {
        #pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
            __syncthreads();
            float sums[4] = {given[i]};
            given[i] = gates[4 * stride * min(start + AHEAD + i, steps - 1)];
            #pragma unroll
            for (int k = 0; k < PART; k += 4) {
                const float4 h = hidden[i % 2][k + own];
                for (int gate = 0; gate < 4; ++gate) {
                    const float* w = weights[gate] + k;
                    sums[gate] = fmaf(h.x, w[0], fmaf(h.y, w[1], fmaf(h.z, w[2], fmaf(h.w, w[3], sums[gate]))));
                }
            }
            for (int gate = 1; gate < 4; ++gate) sums[0] += __shfl_xor_sync(~0u, sums[gate], gate);
            const float squashed = tanh_approx(sums[0]), sigmoid = __fdividef(1, 1 + __expf(-sums[0]));
            const float keep = own == 2 ? squashed : sigmoid;  // only lane 0 has the gates under their right names
            const float write = __shfl_xor_sync(~0u, keep, 1), fresh = __shfl_xor_sync(~0u, keep, 2);
            const float show = __shfl_xor_sync(~0u, keep, 3);
            cell = keep * cell + write * fresh;
            const float h = show * tanh_approx(cell);
            if (own == 0) ((float*)hidden[(i + 1) % 2])[unit] = h;
            if (own == 0 && start + i < steps) out[stride * (start + i)] = h;
        }
    }
}
""")


class ModelNew(Model):
    def forward(self, gates):
        steps, heads, batch, width = gates.shape
        out = gates.new_empty(steps, heads, batch, width // 4)
        kernels.recur(heads * batch, width, gates, self.recurrent, out, steps, batch)
        return out
