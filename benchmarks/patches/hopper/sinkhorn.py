"""Model-written. A thread holds one matrix, and multiplies by four reciprocals in place of sixteen divisions."""

kernels = load_cuda("""
__device__ float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

template <int Along, int Across> __device__ void normalise(float (&plan)[16], float epsilon) {
    for (int line = 0; line < 4; ++line) {
        float* at = plan + line * Across;
        const float factor = reciprocal((at[0] + at[Along]) + (at[2 * Along] + at[3 * Along]) + epsilon);
        for (int i = 0; i < 4; ++i) at[i * Along] *= factor;
    }
}

extern "C" __global__ void balance(const float4* __restrict__ logits, float4* out, long long count, int iterations) {
    const long long matrix = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (matrix >= count) return;
    float plan[16];
    for (int row = 0; row < 4; ++row) {
        const float4 x = logits[4 * matrix + row];
        const float most = fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)), values[4] = {x.x, x.y, x.z, x.w};
        for (int i = 0; i < 4; ++i) plan[4 * row + i] = expf(values[i] - most);
    }
    normalise<1, 4>(plan, 0);
    #pragma unroll 4
    for (int turn = 0; turn < iterations; ++turn) normalise<4, 1>(plan, 1e-6f), normalise<1, 4>(plan, 1e-6f);
    for (int row = 0; row < 4; ++row)
        out[4 * matrix + row] = make_float4(plan[4 * row], plan[4 * row + 1], plan[4 * row + 2], plan[4 * row + 3]);
}
""")
THREADS = 128  # tune: 64, 128, 256


class ModelNew(Model):
    def forward(self, logits):
        out, count = torch.empty_like(logits), logits.shape[0]
        kernels.balance(-(-count // THREADS), THREADS, logits, out, count, self.iterations)
        return out
