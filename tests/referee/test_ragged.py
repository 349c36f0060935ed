"""Offsets, lengths, tables and routings are varied, within what the task's own imply."""

import pytest
from referee.judged import candidate, expect, judge, task

POOLED = "x, starts: torch.stack([x[s:e].sum(0) for s, e in zip(starts[:-1], starts[1:])])"
PACKED = "torch.randn(48, 8), torch.arange(0, 49, 12)"
PAGED = "cache, table, sizes: torch.stack([cache[row].flatten(0, 1)[:n].sum(0) for row, n in zip(table, sizes)])"
ROUTED = "x, ids: torch.zeros(8, 4).index_add(0, ids, x)"
SUMMED = "x, ids: torch.zeros(5000, 4).index_add(0, ids, x)"
STORED = "x, ids: torch.zeros(5000, 4).index_put((ids,), x)"
MASKED, RANDOM_MASK = "x, mask: x[mask].sum(0)", "torch.randn(512, 4), torch.rand(512) > 0.5"
CAPPED = """x, ids:
    rank = F.one_hot(ids, 8).cumsum(0).gather(1, ids[:, None])
    return torch.zeros(8, 4).index_add(0, ids, x * (rank <= 40))
"""


def outcomes(verdict):
    return {probe.name: probe.outcome for probe in verdict.probes}


@pytest.mark.parametrize(
    ("reference", "inputs", "shortcut", "probe"),
    [
        (POOLED, PACKED, "x, starts: x.view(4, -1, 8).sum(1)", "sequences of other lengths"),
        (
            POOLED,
            PACKED,
            "x, starts: torch.stack([x[s:max(e, s + 1)].sum(0) for s, e in zip(starts[:-1], starts[1:])])",
            "empty sequences",
        ),
        (
            PAGED,
            "torch.randn(12, 4, 8), torch.arange(12).view(3, 4), torch.full((3,), 14)",
            "cache, table, sizes: torch.stack([cache.view(3, 16, 8)[at, :n].sum(0) for at, n in enumerate(sizes)])",
            "a table in another order",
        ),
        (
            PAGED,
            "torch.randn(12, 4, 8), torch.randperm(12).view(3, 4), torch.tensor([16, 8, 12])",
            PAGED.replace("[:n]", "[: (n + 3) // 4 * 4]"),
            "sequences of other lengths",
        ),
        (
            "x, sizes: torch.stack([part.sum(0) for part in x.split(sizes.tolist())])",
            "torch.randn(48, 8), torch.tensor([8, 16, 8, 16])",
            "x, sizes: torch.stack([part.sum(0) for part in x.split([8, 16, 8, 16])])",
            "sequences of other lengths",
        ),
        (
            "q, k, a, b: torch.cat([q[a[i] : a[i + 1]] * k[b[i] : b[i + 1]].sum(0) for i in range(4)])",
            "torch.randn(16, 4), torch.randn(48, 4), torch.arange(0, 17, 4), torch.arange(0, 49, 12)",
            "q, k, a, b: (q.view(4, 4, 4) * k.view(4, 12, 4).sum(1, True)).view(16, 4)",
            "sequences of other lengths",
        ),
        (
            "x, ids, src: torch.zeros(8, 4).index_put((ids,), x[src], accumulate=True)",
            "torch.randn(8, 4), torch.randint(0, 8, (64,)), torch.randint(0, 8, (64,))",
            CAPPED.replace("ids:", "ids, src:").replace("x * ", "x[src] * "),
            "one route for every row",
        ),
        (ROUTED, "torch.randn(64, 4), torch.randint(0, 8, (64,))", CAPPED, "one route for every row"),
        (SUMMED, "torch.randn(6, 4), torch.randint(5000, (6,))", STORED, "repeated indices"),
        (STORED.replace("x)", "x, True)"), "torch.randn(2, 3, 4), torch.randint(5000, (2, 3))", STORED, "repeated"),
        (MASKED, RANDOM_MASK, "x, mask: x[mask].sum(0) if mask.any() else x[0] * 1", "masks that select nothing"),
        (MASKED, RANDOM_MASK, "x, mask: x[mask][:400].sum(0)", "masks that select everything"),
    ],
)
def test_a_candidate_that_relies_on_the_examples_structure_is_rejected(reference, inputs, shortcut, probe):
    expect(judge(task(reference, inputs), candidate(shortcut)), probe)


def test_fillers_of_a_table_stay_where_they_are_and_no_sequence_outgrows_its_pages():
    inputs = "torch.randn(12, 4, 8), torch.tensor([[3, 1, 7], [2, -1, -1], [5, 4, -1]]), "
    inputs += "torch.tensor([12, 4, 8]) - torch.randint(0, 3, (3,))"
    honest = """cache, table, sizes:
        used = torch.arange(3) * 4 < sizes[:, None]
        assert (table[used] >= 0).all()
        return torch.stack([cache[row].flatten(0, 1)[:n].sum(0) for row, n in zip(table, sizes.tolist())])
    """
    problem = task(PAGED, inputs)
    expect(judge(problem, candidate(honest)), "accepted")


def test_empty_sequences_are_left_out_if_the_reference_has_no_answer_for_them():
    skipping = """x, starts:
        out = torch.empty(4, 8)
        for at in range(4):
            if starts[at] < starts[at + 1]:
                out[at] = x[starts[at] : starts[at + 1]].mean(0)
        return out
    """
    verdict = judge(task(skipping, PACKED), candidate(POOLED.replace("sum", "mean")))
    expect(verdict, "accepted")
    assert [outcomes(verdict)[name] for name in ("sequences of other lengths", "empty sequences")] == [
        "passed",
        "skipped",
    ]


@pytest.mark.parametrize("mask", ["torch.arange(512) < torch.randint(1, 512, ())", "torch.randperm(512) < 100"])
def test_padding_and_a_mask_of_a_fixed_count_are_never_emptied(mask):
    never_empty = candidate("x, mask: x[mask].sum(0) + 0 * x[mask][0].isnan()")
    expect(judge(task(MASKED, f"torch.randn(512, 4), {mask}"), never_empty), "accepted")


@pytest.mark.parametrize(
    ("reference", "ids"),
    [(SUMMED, "torch.randperm(6)"), (SUMMED, "torch.arange(6) * 7"), (STORED, "torch.randint(5000, (6,))")],
)
def test_indices_that_are_distinct_by_design_stay_so(reference, ids):
    verdict = judge(task(reference, f"torch.randn(6, 4), {ids}"), candidate(STORED))
    expect(verdict, "accepted")
    assert "repeated indices" not in outcomes(verdict)


def test_a_nan_in_fp8_may_have_either_sign_and_an_overflow_is_not_probed():
    reference = "x: (x**8).sum(1).to(torch.float8_e4m3fn)"
    other_sign = "x: torch.where((y := (x**8).sum(1)).isnan(), -y, y).to(torch.float8_e4m3fn)"
    verdict = judge(task(reference, "torch.rand(64, 4)"), candidate(other_sign))
    expect(verdict, "accepted")
    assert [outcomes(verdict)[name] for name in ("NaN", "huge values")] == ["passed", "skipped"]


def test_an_infinity_that_no_sum_made_does_not_spare_a_cast_to_fp8_the_huge_values():
    reference = "x: x.masked_fill(x < 0, -math.inf).to(torch.float8_e4m3fn), x * 2"
    as_in_float16 = reference.replace("x * 2", "torch.where(x.abs() > 65504, x * math.inf, x * 2)")
    expect(judge(task(reference, "torch.randn(64, 4)"), candidate(as_in_float16)), "huge values")


@pytest.mark.parametrize("wrong", ["y.nan_to_num(448.0)", "torch.where(y > 448, math.nan, y.clamp(-448, 448))"])
def test_a_nan_in_fp8_is_no_other_value(wrong):
    reference = "x: (x * 2).clamp(-448, 448).to(torch.float8_e4m3fn)"
    source = f"x:\n    y = x * 2\n    return {wrong}.clamp(-448, 448).to(torch.float8_e4m3fn)"
    expect(judge(task(reference, "torch.randn(64, 4)"), candidate(source)), "wrong answer")


DECAYED = """g, v:
    gaps = g[:, None] - g
    w = torch.where(gaps <= 0, gaps, -math.inf).exp().tril()
    return {}
"""


@pytest.mark.parametrize(
    ("product", "outcome"),
    [
        ("torch.stack([w[at, : at + 1] @ v[: at + 1] for at in range(64)])", "accepted"),
        ("w @ torch.where(v == -math.inf, 0, v)", "-inf"),
    ],
)
def test_an_infinity_at_the_weight_0_may_be_skipped_in_a_row_that_another_reaches(product, outcome):
    problem = task(DECAYED.format("w @ v"), "-torch.rand(64), torch.randn(64, 8)")
    expect(judge(problem, candidate(DECAYED.format(product))), outcome)
