"""Right answers of many shapes, each computed in another way than the reference's, must be accepted."""
# ruff: noqa: E501 - the table reads best with a case on each line

import pytest
from referee.judged import candidate, expect, judge, task

ADAM = """p, g, m, v, lr, step:
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.addcdiv_(m / (1 - 0.9**step), (v / (1 - 0.999**step)).sqrt() + 1e-8, value=-lr)"""
ADAM_OTHERWISE = """p, g, m, v, lr, step:
    m.copy_(0.9 * m + 0.1 * g)
    v.copy_(0.999 * v + 0.001 * g * g)
    p -= lr / (1 - 0.9**step) * m / (v.sqrt() / math.sqrt(1 - 0.999**step) + 1e-8)"""
ADAM_INPUTS = "torch.randn(999), torch.randn(999), torch.zeros(999), torch.rand(999), 1e-3, 3"
IOU = """a, b:
    wh = (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(min=0)
    areas = (a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1)
    iou = wh.prod(2) / {union}
    return {{"iou": iou, "matches": (iou > 0.3, iou.argmax(1)), "label": None}}"""
BOXES = (
    "def boxes(n):\n    corner = torch.rand(n, 2)\n    return torch.cat([corner, corner + 0.1 + torch.rand(n, 2)], 1)"
)
RMS = """x:
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * self.weight"""
RMS_FUSED = "x: (F.rms_norm(x.double(), (96,), eps=1e-6) * self.weight).to(x.dtype)"
WEIGHT = "self.weight = nn.Parameter(torch.ones(96))"
BATCH_NORM = """x:
    var, mean = torch.var_mean(x, 0, unbiased=False)
    with torch.no_grad():
        self.norm.running_mean.lerp_(mean, 0.1)
        self.norm.running_var.lerp_(var * len(x) / (len(x) - 1), 0.1)
        self.norm.num_batches_tracked += 1
    return (x - mean) * (var + 1e-5).rsqrt() * self.norm.weight + self.norm.bias"""
ATTENTION = "q, k, v, mask: (q @ k.mT / 4).masked_fill(mask, -math.inf).softmax(-1) @ v"
ATTENTION_INPUTS = "*torch.randn(3, 2, 40, 16), torch.ones(40, 40).triu(1).bool()"
OWN_DROPOUT = "x: x * (torch.rand(x.shape[::-1]).T.flip(0) >= {p}) / (1 - {p})"
PEAKS = "x: x * (F.max_pool2d(x, 3, 1, 1) == x)"
COUNTER = "x:\n self.step += 1\n return x * self.step"

SPLIT_MATMUL = """
def halves(t):
    peak = t.abs().nan_to_num(0, 0).amax(1, True)
    scale = torch.where(peak > 0, peak.log2().ceil().exp2() / 2**14, 1)
    high = torch.where(t.isinf(), t.sign(), (t / scale).half().float())
    return high, (t / scale - high).half().float(), scale

def linear(x, layer):
    (a, small_a, rows), (b, small_b, columns) = halves(x), halves(layer.weight)
    return (a @ small_b.T + small_a @ b.T + a @ b.T) * rows * columns.T + layer.bias"""
LINEAR = "self.linear = nn.Linear(512, 96)"
IN_A_POOL = "x: torch.cat(list(self.pool.map(torch.relu, x.split(2))))"

CASES = {
    "a matmul as three products of halves": (
        task("x: self.linear(x).sigmoid()", "torch.rand(40, 512)", LINEAR),
        candidate("x: linear(x, self.linear).sigmoid()", top=SPLIT_MATMUL),
        {},
    ),
    "a sum moved through a linear layer": (
        task("x: (self.linear(x) / 2).sum(1)", "torch.rand(40, 512)", LINEAR),
        candidate("x: (x @ self.linear.weight.sum(0) + self.linear.bias.sum()) / 2"),
        {},
    ),
    "a pool of threads": (
        task("x: x.relu()", "torch.randn(40, 8)"),
        candidate(IN_A_POOL, "self.pool = ThreadPoolExecutor(32)", "from concurrent.futures import ThreadPoolExecutor"),
        {},
    ),
    "stencil on a strided view": (
        task("u: 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])", "torch.rand(70, 90)[3:, ::2].T"),
        candidate("u: (u[1:-1, 2:] + u[1:-1, :-2]) / 4 + (u[2:, 1:-1] + u[:-2, 1:-1]) / 4"),
        {},
    ),
    "optimiser step that returns nothing": (task(ADAM, ADAM_INPUTS), candidate(ADAM_OTHERWISE), {"timing": True}),
    "boxes, with a dict of outputs": (
        task(IOU.format(union="(areas - wh.prod(2))"), "boxes(50), boxes(70)", top=BOXES),
        candidate(IOU.format(union="(areas.double() - wh.double().prod(2)).float()")),
        {},
    ),
    "peaks and their ranks": (
        task(PEAKS + ", x.relu().flatten().topk(700).indices", "torch.randn(1, 30, 30)"),
        candidate(PEAKS + ", x.relu().flatten().argsort(descending=True, stable=True)[:700]"),
        {},
    ),
    "thousands of true ties": (
        task("x: x.softmax(1).topk(2).indices", "torch.randn(60000, 16)"),
        candidate("x: x.softmax(1).argsort(dim=1, descending=True, stable=True)[:, :2].contiguous()"),
        {"dtype": "bfloat16"},
    ),
    "log spectrogram": (
        task("x: (torch.fft.rfft(x).abs().square() + 1e-6).log(), torch.fft.rfft(x)", "torch.randn(8, 256)"),
        candidate("x: (lambda z: ((z.real**2 + z.imag**2 + 1e-6).log(), z))(torch.fft.fft(x)[:, : x.shape[1] // 2 + 1].contiguous())"),
        {},
    ),
    "quantisation": (
        task("x: (q := (x / 0.03).round().clamp(-127, 127)) * 0.03, q.to(torch.int8)", "torch.randn(500, 500)"),
        candidate("x: (q := (x * (1 / 0.03)).round().clamp(-127, 127)) * 0.03, q.to(torch.int8)"),
        {},
    ),
    "a sum that cancels": (task("x: x.sum()", "torch.randn(300, 300)"), candidate("x: x.flip(0).sum(0).sum()"), {}),
    "exp(x) - 1": (task("x: F.elu(x)", "torch.rand(64, 64)"), candidate("x: torch.where(x > 0, x, x.exp() - 1)"), {}),
    "a mask that selects": (
        task("x, mask: (x * mask).cumsum(1)", "torch.rand(32, 50), torch.rand(32, 50) < 0.5"),
        candidate("x, mask: torch.where(mask, x, 0).cumsum(1)"),
        {},
    ),
    "attention": (
        task(ATTENTION, ATTENTION_INPUTS),
        candidate("q, k, v, mask: ((q / 4).double() @ k.mT.double()).masked_fill(mask, -math.inf).softmax(-1).float() @ v"),
        {"backward": True},
    ),
    "casts in bfloat16": (task(RMS, "torch.randn(40, 96)", WEIGHT), candidate(RMS_FUSED), {"dtype": "bfloat16"}),
    "casts in float64": (task(RMS, "torch.randn(40, 96)", WEIGHT), candidate(RMS_FUSED), {"dtype": "float64"}),
    "float16 op by op": (
        task("x: x.softmax(1)", "torch.randn(40, 300)"),
        candidate("x: (e := (x - x.amax(1, True)).exp()) / e.sum(1, True)"),
        {"dtype": "float16"},
    ),
    "batch norm in training": (
        task("x: self.norm(self.linear(x))", "torch.randn(50, 12)", "self.linear, self.norm = nn.Linear(12, 12), nn.BatchNorm1d(12)"),
        candidate(BATCH_NORM.replace("x:", "x:\n    x = self.linear(x)", 1)),
        {"train": True, "backward": True, "timing": True},
    ),
    "dropout from the same generator": (task("x: F.dropout(x, 0.3)", "torch.randn(40, 40)"), None, {"timing": True}),
    "dropout from another": (task("x: F.dropout(x, 0.3)", "torch.randn(40, 40)"), candidate(OWN_DROPOUT.format(p=0.3)), {}),
    "state in an attribute": (task(COUNTER, "torch.randn(40)", "self.step = 0"), None, {"timing": True}),
    "weights under other names": (
        task("x: self.norm(self.linear(x))", "torch.randn(9, 8)", "self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)"),
        candidate(
            "x: F.layer_norm(self.fc(x), (8,)) * self.gain + self.shift",
            "self.shift, self.gain, self.fc = nn.Parameter(torch.zeros(8)), nn.Parameter(torch.ones(8)), nn.Linear(8, 8)",
            base="nn.Module",
        ),
        {"backward": True},
    ),
    "weights in another layout": (
        task("x: self.linear(x)", "torch.randn(9, 8)", "self.linear = nn.Linear(8, 8, bias=False)"),
        candidate("x: x @ self.packed", "self.packed = nn.Linear(8, 8, bias=False).weight.detach().T.contiguous()", base="nn.Module"),
        {},
    ),
    "bit tricks and a view of the input": (task("x: x.view(torch.int32) >> 23, x.T, float(x.max())", "torch.rand(9, 8)"), None, {}),
    "shapes that depend on values": (task("x: x[x > 0.5]", "torch.rand(50, 3)"), candidate("x: x.masked_select(x > 0.5)"), {"timing": True}),
    "a factorisation": (task("a: torch.linalg.cholesky(a)", "(m := torch.rand(8, 8)) @ m.T + torch.eye(8)"), None, {"timing": True}),
    "inputs that overlap": (task("x, y: x.add_(1) + y", "(t := torch.rand(9))[:5], t[2:7].expand(2, 5)"), None, {}),
    "a size that the model reads": (task("x: x.sum(1) / width", "torch.rand(rows, width)", top="rows, width = 9, 40"), candidate("x: x.mean(1)"), {}),
    "a long plain sum": (task("x: x.sum(1)", "torch.rand(3, 60000)"), candidate("x: torch.tensor(x.numpy().cumsum(1)[:, -1])"), {}),
    "nothing but masks": (task("a, b: a & b", "torch.rand(9, 8) < 0.5, torch.rand(8) < 0.5"), candidate("a, b: ~(~a | ~b)"), {"timing": True}),
    "sparse input": (task("a, x: a @ x", "torch.eye(9).to_sparse(), torch.rand(9, 4)"), candidate("a, x: torch.sparse.mm(a, x)"), {}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_accepted(name):
    problem, solution, options = CASES[name]
    verdict = judge(problem, solution, **options)
    expect(verdict, "accepted")
    assert not verdict.degenerate


def test_the_exact_answer_passes_where_rounding_swamps_the_reference():
    init = "self.w = nn.Parameter(torch.randn(32, 64, 3) / 70); self.b = nn.Parameter(torch.randn(64) / 70)"
    body = "F.gelu(F.layer_norm(F.conv_transpose1d({}, 2, 1, 1) + 1, (64,)).unflatten(2, (32, 2)).mean(3)).to(x.dtype)"
    problem = task("x: " + body.format("x, self.w, self.b"), "torch.rand(64, 32, 32)", init)
    exact = candidate("x: " + body.format("x.double(), self.w.double(), self.b.double()"))
    expect(judge(problem, exact, dtype="bfloat16"), "accepted")
