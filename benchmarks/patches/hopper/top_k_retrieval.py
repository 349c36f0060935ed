"""Model-written. Scores in float16, with a bound on their error, leave a few keys to be scored in float32.

The scores are never stored: each group of keys keeps only its best, with that key's place, and its second best.
"""

import torch
import triton
import triton.language as tl

ROWS = 128  # tune: 64, 128, 256
WARPS = 8  # tune: 4, 8
STAGES = 3  # tune: 2, 3, 4
TILE, MEMBERS, NARROWED = 64, 64, 64


@triton.jit
def narrow(q, keys, halves, norms, QUERIES: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr):
    """Queries are scaled to fit float16. Keys that do not fit it get an infinite norm."""
    block = tl.program_id(0)
    at = (block * ROWS + tl.arange(0, ROWS))[:, None] * DIM + tl.arange(0, DIM)
    if block < QUERIES // ROWS:
        x = tl.load(q + at)
        x /= tl.max(tl.abs(x), 1)[:, None]
        tl.store(norms + block * ROWS + tl.arange(0, ROWS), tl.sqrt(tl.sum(x * x, 1)))
    else:
        x = tl.load(keys + at - QUERIES * DIM)
        norm = tl.sqrt(tl.sum(x * x, 1))
        tl.store(norms + QUERIES + block - QUERIES // ROWS, tl.max(tl.where(norm < 65000, norm, float("inf"))))
    tl.store(halves + at, x)


@triton.jit
def leaders(
    halves, out, QUERIES: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, MEMBERS: tl.constexpr
):
    """A group has the same column of MEMBERS tiles. The low bits of a score say which tile it is from."""
    rows, columns, terms = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TILE), tl.arange(0, DIM)
    queries = tl.load(halves + rows[:, None] * DIM + terms)
    keys = halves + (QUERIES + tl.program_id(1) * MEMBERS * TILE + columns[:, None]) * DIM + terms
    best = tl.full((ROWS, TILE), -float("inf"), tl.float32)
    second = best
    for member in range(MEMBERS):
        scores = tl.dot(queries, tl.trans(tl.load(keys + member * TILE * DIM)))
        scores = (scores.to(tl.int32, bitcast=True) & -MEMBERS | member).to(tl.float32, bitcast=True)
        second = tl.maximum(second, tl.minimum(best, scores))
        best = tl.maximum(best, scores)
    groups = tl.num_programs(1) * TILE
    out += rows[:, None] * 2 * groups + tl.program_id(1) * TILE + columns
    tl.store(out, best)
    tl.store(out + groups, second)


kernels = load_cuda("""
constexpr int THREADS = 256, DIM = 128, CHOSEN = 32, TILE = 64, MEMBERS = 64, MOST_GROUPS = 1024, NARROWED = 64;

// In the order of the scores, with NaN above all, and then of the slots.
__device__ long long entry(float score, int slot) {
    const int bits = __float_as_int(score), key = score != score ? 0x7fffffff : bits ^ (bits >> 31 & 0x7fffffff);
    return (long long)key << 32 | 0x7fffffff - slot;
}
__device__ float score_of(long long entry) { const int key = entry >> 32; return __int_as_float(key ^ (key >> 31 & 0x7fffffff)); }
__device__ int slot_of(long long entry) { return 0x7fffffff - int(entry); }

extern "C" __global__ void __launch_bounds__(THREADS, 4)
retrieve(const float4* __restrict__ q, const float4* __restrict__ keys, const float4* __restrict__ values,
         const float* __restrict__ leaders, const float* __restrict__ norms, float4* out, int groups, int width) {
    __shared__ float maxima[THREADS / 2], key_norms[THREADS / 32], least, weights[CHOSEN];
    __shared__ int singles[MOST_GROUPS], wholes[MOST_GROUPS], counts[2];
    __shared__ long long entries[THREADS];
    const int thread = threadIdx.x;
    const long long query = blockIdx.x;
    leaders += 2 * groups * query;

    float most = -INFINITY, key_norm = 0;
    for (int at = thread; at < groups; at += THREADS) most = fmaxf(most, leaders[at]);
    for (int at = thread; at < groups * MEMBERS / NARROWED; at += THREADS) key_norm = fmaxf(key_norm, norms[gridDim.x + at]);
    for (int gap = 16; gap; gap /= 2) key_norm = fmaxf(key_norm, __shfl_xor_sync(~0u, key_norm, gap));
    maxima[thread / 2] = most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
    key_norms[thread / 32] = key_norm;
    if (thread < 2) counts[thread] = 0;
    __syncthreads();
    if (thread < THREADS / 2) {  // at least CHOSEN keys reach the maximum of that rank
        int above = 0, level = 0;
        most = maxima[thread];
        for (int other = 0; other < THREADS / 2; ++other) above += maxima[other] > most, level += maxima[other] >= most;
        if (above < CHOSEN && level >= CHOSEN) least = most;
    }
    __syncthreads();
    for (int warp = 0; warp < THREADS / 32; ++warp) key_norm = fmaxf(key_norm, key_norms[warp]);
    // Each operand is off by 2^-11, or 2^-25 if it is subnormal. The rest covers the sum and the low bits.
    const float threshold = least - 2 * norms[query] * (1.1f / 1024 * key_norm + 1e-6f);
    for (int at = thread; at < groups; at += THREADS) {
        const int first = at / TILE * TILE * MEMBERS + at % TILE;
        if (!(leaders[groups + at] < threshold)) wholes[atomicAdd(counts + 1, 1)] = first;
        else if (leaders[at] >= threshold)
            singles[atomicAdd(counts, 1)] = first + (__float_as_int(leaders[at]) & MEMBERS - 1) * TILE;
    }
    float4 own[DIM / 32];
    for (int i = 0; i < DIM / 32; ++i) own[i] = q[query * (DIM / 4) + 8 * i + thread % 8];
    __syncthreads();

    const int total = counts[0] + counts[1] * MEMBERS;
    for (int done = 0, kept = 0; done < total; kept = CHOSEN) {
        const int count = min(total - done, THREADS - kept);
        for (int start = thread / 32 * 4; start < count; start += THREADS / 8) {  // eight lanes score a key
            const int at = min(start + thread % 32 / 8, count - 1), rest = done + at - counts[0];
            const int slot = rest < 0 ? singles[done + at] : wholes[rest / MEMBERS] + rest % MEMBERS * TILE;
            float score = 0;
            for (int i = 0; i < DIM / 32; ++i) {
                const float4 key = keys[(long long)slot * (DIM / 4) + 8 * i + thread % 8];
                score += key.x * own[i].x + key.y * own[i].y + key.z * own[i].z + key.w * own[i].w;
            }
            for (int gap = 4; gap; gap /= 2) score += __shfl_xor_sync(~0u, score, gap);
            if (thread % 8 == 0) entries[kept + at] = entry(score, slot);
        }
        __syncthreads();
        const long long mine = entries[thread];
        int rank = thread < kept + count ? 0 : CHOSEN;
        if (rank == 0)
            for (int other = 0; other < kept + count; ++other) rank += entries[other] > mine;
        __syncthreads();
        if (rank < CHOSEN) entries[rank] = mine;
        __syncthreads();
        done += count;
    }
    if (thread < CHOSEN) {
        const float weight = expf(score_of(entries[thread]) - score_of(entries[0]));
        float sum = weight;
        for (int gap = 16; gap; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
        weights[thread] = weight / sum;
    }
    __syncthreads();
    for (int at = thread; at < width; at += THREADS) {
        float4 sum = {};
        #pragma unroll 8
        for (int i = 0; i < CHOSEN; ++i) {
            const float4 x = __ldcs(values + (long long)slot_of(entries[i]) * width + at);
            sum = {sum.x + weights[i] * x.x, sum.y + weights[i] * x.y, sum.z + weights[i] * x.z, sum.w + weights[i] * x.w};
        }
        out[query * width + at] = sum;
    }
}
""")


class ModelNew(Model):
    def forward(self, q):
        keys, values = self.keys, self.values
        (count, dim), (slots, width) = q.shape, values.shape
        groups, halves = slots // MEMBERS, q.new_empty(count + slots, dim, dtype=torch.float16)
        norms, best = q.new_empty(count + slots // NARROWED), q.new_empty(count, 2, groups)
        narrow[((count + slots) // NARROWED,)](q, keys, halves, norms, count, dim, NARROWED)
        sizes = (count, dim, ROWS, TILE, MEMBERS)
        leaders[count // ROWS, groups // TILE](halves, best, *sizes, num_warps=WARPS, num_stages=STAGES)
        out = q.new_empty(count, width)
        kernels.retrieve(count, 256, q, keys, values, best, norms, out, groups, width // 4)
        return out
