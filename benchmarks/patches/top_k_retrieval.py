"""A model-written patch for the workload of this name: `python benchmarks/mcp_session.py TASK PATCH`."""

CHOICES = {"without": ["narrow topk", "topk by ranks", "topk by sorting"]}

kernels = load_cpp("""
#include <algorithm>
#include <cstring>
constexpr int RUNS = 128;  // tune: 64, 128, 256

// In the order of the floats, with NaN above all.
static inline int key(float value) {
    int bits;
    std::memcpy(&bits, &value, 4);
    return value != value ? INT32_MAX : bits ^ ((bits >> 31) & INT32_MAX);
}

extern "C" void best(const float* x, float* values, long* places, long rows, long width, long k) {
    #pragma omp parallel for
    for (long row = 0; row < rows; row++) {
        const float* line = x + row * width;
        int most[RUNS], least = INT32_MIN, count = 0;
        std::fill(most, most + RUNS, INT32_MIN);
        for (long at = 0; at + RUNS <= width; at += RUNS)
            for (int run = 0; run < RUNS; run++) most[run] = std::max(most[run], key(line[at + run]));
        // At least k elements reach the k-th largest of the runs' maxima.
        for (int run = 0; run < RUNS; run++) {
            int above = 0;
            for (int other = 0; other < RUNS; other++) above += most[other] >= most[run];
            least = above >= k ? std::max(least, most[run]) : least;
        }
        long kept[width + 1];
        auto keep = [&](long at) {
            kept[count] = long(key(line[at])) << 32 | (INT32_MAX - at);
            count += key(line[at]) >= least;
        };
        for (int run = 0; run < RUNS; run++)
            for (long at = run; most[run] >= least && at < width - width % RUNS; at += RUNS) keep(at);
        for (long at = width - width % RUNS; at < width; at++) keep(at);
        for (int one = 0; one < count; one++) {
            long rank = 0, at = INT32_MAX - (kept[one] & INT32_MAX);
            for (int other = 0; other < count; other++) rank += kept[other] > kept[one];
            if (rank < k) values[row * k + rank] = line[at], places[row * k + rank] = at;
        }
    }
}
""")


@replaces("topk")
def topk(x, k, *rest):
    values, places = x.new_empty(len(x), k), x.new_empty(len(x), k, dtype=torch.int64)
    kernels.best(x, values, places, *x.shape, k)
    return values, places
