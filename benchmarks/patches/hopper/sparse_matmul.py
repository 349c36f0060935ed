"""Model-written. The features go in slices that fit the L2 cache. A few lanes sum a short row, and a block a long one."""

LANES = 8  # tune: 4, 8, 16, 32

kernels = load_cuda("""
constexpr int THREADS = 256, LONG = 128;
constexpr int UNROLL = 4;  // tune: 2, 4, 8

extern "C" __global__ void __launch_bounds__(THREADS)
multiply(const int* __restrict__ starts, const int* __restrict__ columns, const float* __restrict__ values,
         const float4* __restrict__ features, float4* out, int rows, int width, int lanes, int searchers) {
    __shared__ float4 partial[THREADS];
    __shared__ int found[THREADS], count;
    const int group = threadIdx.x / lanes, groups = THREADS / lanes, place = blockIdx.y * lanes + threadIdx.x % lanes;
    auto sum_of = [&](int at, int end, int step) {
        float4 sum = {};
        for (; at < end; at += step) {
            float4 x[UNROLL] = {};
            float weights[UNROLL] = {};
            int picks[UNROLL];
            for (int i = 0; i < UNROLL; ++i)
                if (at + i < end) picks[i] = columns[at + i], weights[i] = values[at + i];
            for (int i = 0; i < UNROLL; ++i)
                if (at + i < end) x[i] = __ldcg(features + (long long)picks[i] * width + place);
            for (int i = 0; i < UNROLL; ++i) {
                const float w = weights[i];
                sum = {sum.x + w * x[i].x, sum.y + w * x[i].y, sum.z + w * x[i].z, sum.w + w * x[i].w};
            }
        }
        return sum;
    };
    if (blockIdx.x >= searchers) {
        const long long row = (blockIdx.x - searchers) * groups + group;
        if (row < rows && starts[row + 1] - starts[row] <= LONG)
            __stcs(out + row * width + place, sum_of(starts[row], starts[row + 1], UNROLL));
        return;
    }
    // The first blocks look for long rows, each among rows that lie far apart.
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    if (const int row = blockIdx.x + threadIdx.x * searchers; row < rows && starts[row + 1] - starts[row] > LONG)
        found[atomicAdd(&count, 1)] = row;
    __syncthreads();
    for (int i = 0; i < count; ++i) {
        const long long row = found[i];
        float4 sum = partial[threadIdx.x] = sum_of(starts[row] + group * UNROLL, starts[row + 1], groups * UNROLL);
        __syncthreads();
        if (group == 0) {
            for (int other = threadIdx.x + lanes; other < THREADS; other += lanes) {
                const float4 x = partial[other];
                sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
            }
            out[row * width + place] = sum;
        }
        __syncthreads();
    }
}
""")


class ModelNew(Model):
    def forward(self, adjacency, features):
        parts = (adjacency.crow_indices(), adjacency.col_indices(), adjacency.values())
        if parts[0].dtype != torch.int32 or not all(each.is_contiguous() for each in parts):
            return adjacency @ features
        rows, width = adjacency.shape[0], features.shape[1] // 4
        out, searchers = features.new_empty(rows, 4 * width), -(-rows // 256)
        grid = (searchers + -(-rows * LANES // 256), width // LANES)
        kernels.multiply(grid, 256, *parts, features, out, rows, width, LANES, searchers)
        return out
