"""Code whose sizes or control flow depend on data, as people write it. Each case can draw its arguments."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn

CASES = {}
TOKENS, SEQUENCES, WIDTH, EXPERTS = 70, 5, 16, 6


def case(draw):
    def register(target):
        CASES[target.__name__] = target, draw
        return target

    return register


def offsets(draw, total=TOKENS, count=SEQUENCES, least=0):
    """Draw 1 has empty segments where it may, and draw 2 one that takes all that it can."""
    cuts = torch.randint(0, total - least * count + 1, (count - 1,)).sort().values
    cuts = [cuts, cuts[[0, 0, *range(2, count - 2), -2]], cuts * 0][min(draw, 2) * (draw < 3)]
    inner = cuts + least * torch.arange(1, count)
    return torch.cat([torch.tensor([0]), inner, torch.tensor([total])]).int()


def routes(draw, choices=2):
    """In draw 1 an expert takes every token, and in draw 2 most take none."""
    scores = torch.rand(TOKENS, EXPERTS)
    scores[:, 3] += draw in (1, 2)
    scores[:, 0] += draw == 2
    return scores.topk(choices).indices


def masked(draw):
    return torch.randn(TOKENS, WIDTH), torch.rand(TOKENS) < [0.5, 0.0, 1.0, 0.1][draw % 4]


def some_masked(draw):
    x, mask = masked(draw)
    return x, mask.index_fill(0, torch.tensor([3, 9]), True)


def packed(draw):
    return torch.randn(TOKENS, WIDTH), offsets(draw)


def packed_with_none_empty(draw):
    return torch.randn(TOKENS, WIDTH), offsets(draw, least=2)


def lengths(draw):
    return torch.randn(TOKENS, WIDTH), offsets(draw, least=1).diff()


def padded(draw):
    return torch.randn(SEQUENCES, 20, WIDTH), torch.randint(1, 21, (SEQUENCES,))


def heads(draw):
    return *torch.randn(3, TOKENS, 2, WIDTH).clone(), offsets(draw)


def experts(draw):
    up, down = torch.randn(EXPERTS, 48, WIDTH) / 4, torch.randn(EXPERTS, WIDTH, 24) / 4
    return torch.randn(TOKENS, WIDTH), up, down, torch.rand(TOKENS, 2) + 0.1, routes(draw)


def pages(draw):
    table = torch.randint(0, 12, (SEQUENCES, 4)) if draw % 2 else torch.randperm(24)[:20].view(SEQUENCES, 4)
    sizes = torch.randint(1, 33, (SEQUENCES,))
    table = table.masked_fill(torch.arange(4) * 8 >= sizes[:, None], -1 if draw % 2 else 999)
    return torch.randn(SEQUENCES, 4, WIDTH), torch.randn(24, 8, 2, WIDTH), torch.randn(24, 8, 2, WIDTH), table, sizes


def signed(draw):
    return (torch.randn(8, WIDTH) + (-1) ** draw,)


# Masks


@case(masked)
def masked_sums(x, mask):
    kept = x[mask]
    return kept.square().sum(), kept.sum(0), kept.mean(), mask.nonzero().sum(), x.masked_select(x > 0).sqrt().sum()


@case(some_masked)
def masked_statistics(x, mask):
    kept = x[mask]
    again = kept[kept[:, 0] > -9]
    return kept.amax(0), kept.var(0), kept.logsumexp(0), kept[:, 0].argmax(), again.norm(), kept[-1], kept.size(0) * x


@case(masked)
def masked_update(x, mask):
    out = x.clone()
    out[mask] = x[mask].abs().log() @ x[:WIDTH]
    out[~mask] *= 2
    return out


@case(masked)
def masked_result(x, mask):
    return (x[mask] * 2).sin(), torch.where(mask)[0] + 1


@case(lambda draw: (*some_masked(draw), torch.randint(0, WIDTH, (TOKENS,))))
def masked_loss(x, mask, labels):
    return F.cross_entropy(x[mask], labels[mask], label_smoothing=0.1) + F.mse_loss(x[mask], x[mask].tanh())


@case(masked)
def masked_sort(x, mask):
    return (x * 2)[mask].sort(0).values.sum(1), x.exp()


@case(lambda draw: (*masked(draw), torch.randperm(90)[:TOKENS], torch.randn(90, WIDTH)))
def cache_write(x, mask, slots, cache):
    slots, cache = torch.where(mask, slots, -1), cache.clone()
    cache[slots[slots >= 0]] = x[slots >= 0]
    return cache


@case(lengths)
def repeated(x, counts):
    return x[:SEQUENCES].repeat_interleave(counts, dim=0, output_size=TOKENS) + x


# Experts


@case(experts)
def experts_by_where(x, up, down, weights, ids):
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        token, choice = torch.where(ids == expert)
        if token.numel() == 0:
            continue
        gate, value = F.linear(x[token], up[expert]).chunk(2, dim=-1)
        out.index_add_(0, token, (F.silu(gate) * value) @ down[expert].T * weights[token, choice, None])
    return out


@case(experts)
def experts_by_mask(x, up, down, weights, ids):
    out, copies = x.new_zeros(*ids.shape, WIDTH), x[:, None].expand(-1, 2, -1)
    for expert, (first, second) in enumerate(zip(up, down, strict=True)):
        mask = ids == expert
        if mask.any():
            out[mask] = (copies[mask] @ first.T)[:, :24].relu() @ second.T
    return (out * weights[..., None]).sum(1)


@case(experts)
def experts_that_are_hit(x, up, down, weights, ids):
    out, chosen = torch.zeros_like(x), F.one_hot(ids, EXPERTS).permute(2, 1, 0)
    for hit in (chosen.sum((1, 2)) > 0).nonzero():
        hit = hit[0]
        choice, token = torch.where(chosen[hit])
        out[token] += F.linear(F.linear(x[token], up[hit])[:, 24:].tanh(), down[hit]) * weights[token, choice, None]
    return out


@case(lambda draw: (torch.randn(TOKENS, WIDTH) + draw % 2,))
class ExpertModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH)) for _ in range(4)
        )

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for at, expert in enumerate(self.experts):
            token, choice = (ids == at).nonzero(as_tuple=True)
            out[token] += weights[token, choice].unsqueeze(-1) * expert(x[token])
        return out


@case(lambda draw: (routes(draw),))
def tokens_by_expert(ids):
    found = []
    for expert in range(EXPERTS):
        places = torch.nonzero(ids.flatten() == expert).flatten()
        if len(places):
            found.append(places)
    return torch.cat(found)


# Segments


@case(heads)
def packed_attention(q, k, v, starts):
    out, bounds = torch.zeros_like(q), starts.tolist()
    for start, end in itertools.pairwise(bounds):
        if end <= start:
            continue
        parts = (each[start:end].transpose(0, 1) for each in (q, k, v))
        out[start:end] = F.scaled_dot_product_attention(*parts, is_causal=True).transpose(0, 1)
    return out


@case(heads)
def attention_written_out(q, k, v, starts):
    outs = []
    for at in range(len(starts) - 1):
        start, end = int(starts[at]), starts[at + 1].item()
        scores = torch.einsum("qhd,khd->hqk", q[start:end], k[start:end]) / math.sqrt(WIDTH)
        future = torch.ones(end - start, end - start, dtype=torch.bool, device=q.device).triu(1)
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        outs.append((weights @ v[start:end].transpose(0, 1)).transpose(0, 1))
    return torch.cat(outs)


@case(packed_with_none_empty)
def pooling(x, starts):
    means = torch.stack([x[start:end].mean(0) for start, end in zip(starts[:-1], starts[1:], strict=True)])  # noqa: RUF007
    parts = x.split(starts.diff().tolist())
    return means, torch.stack([torch.cat([part.max(0).values, part[-1], part.std(0)]) for part in parts])


@case(packed)
def softmax_and_scan(x, starts):
    out, bounds = torch.empty_like(x), starts.tolist()
    for at in range(SEQUENCES):
        part = x[bounds[at] : bounds[at + 1]]
        if len(part) > 0:
            out[bounds[at] : bounds[at + 1]] = (
                part.softmax(0).cumsum(0) + torch.arange(len(part), device=x.device)[:, None]
            )
    return out


@case(lengths)
def running_offset(x, sizes):
    offset, loss, count = 0, 0.0, 0
    for size in sizes.tolist():
        if size > 1:
            loss += x[offset : offset + size].square().mean() / math.sqrt(size)
            count += 1
        offset += size
    return loss / max(count, 1), x * offset


@case(padded)
def padded_batch(x, sizes):
    out = x.new_zeros(len(x), WIDTH)
    for at in range(x.shape[0]):
        row = x[at, : sizes[at]]
        out[at] = (row @ row[0]).softmax(0) @ row
    return out


@case(pages)
def paged_decoding(q, keys, values, table, sizes):
    out = torch.empty_like(q)
    for at, size in enumerate(sizes.tolist()):
        used = table[at, : (size + 7) // 8]
        k, v = (each[used].reshape(-1, 2, WIDTH)[:size].repeat_interleave(2, dim=1) for each in (keys, values))
        out[at] = torch.einsum("hk,khd->hd", torch.einsum("hd,khd->hk", q[at], k).softmax(-1), v)
    return out


@case(pages)
def paged_by_positions(q, keys, values, table, sizes):
    outs = []
    for at in range(len(q)):
        places = torch.arange(sizes[at].item(), device=q.device)
        k, v = (each[table[at, places // 8], places % 8].transpose(0, 1) for each in (keys, values))
        outs.append(F.scaled_dot_product_attention(q[at, :, None], k, v, enable_gqa=True)[:, 0])
    return torch.stack(outs)


@case(pages)
def paged_by_lists(q, keys, values, table, sizes):
    out = torch.empty_like(q)
    for at, size in enumerate(sizes.tolist()):
        slots = []
        for page in range((size + 7) // 8):
            first = table[at, page].item() * 8
            for place in range(min(8, size - page * 8)):
                slots.append(first + place)
        slots = torch.tensor(slots, device=q.device)
        k, v = (each.flatten(0, 1)[slots, 0] for each in (keys, values))
        out[at] = (q[at] @ k.T).softmax(-1) @ v
    return out


@case(packed)
def carried_state(x, starts):
    state, bounds = x[0], starts.tolist()
    for at in range(SEQUENCES):
        state = (state + x[bounds[at] : bounds[at + 1]].sum(0)).tanh()
    return state


# Branches


@case(signed)
def two_sides(x):
    if x.sum() > 0 and not x.isnan().any():
        y, scale = x.abs().sqrt(), 2
    else:
        y, scale = x.cos(), 3
    return y * scale if y.mean() > 0.6 else y - 1


@case(signed)
def early_return(x):
    if (largest := x.max().item()) < 2:
        return x * 2
    y = x.clone()
    if largest > 2.5:
        y /= largest
        y[0] = 1
    return y + 1


@case(lambda draw: (torch.randn(8, WIDTH), torch.randint(0, 8, (4,)) + 50 * (draw % 2)))
def guarded_lookup(x, ids):
    y = x[:4] + 1
    if ids.max() < len(x):
        y = x[ids] * 2
    return y


def checked(x):
    if (x < 0).any():
        raise ValueError("negative")
    assert x.max() < 9, "large"
    return x.sqrt()


# Lists and joins


@case(lambda draw: (routes(draw),))
def padded_to_blocks(ids):
    found, blocks = [], []
    for expert in range(EXPERTS):
        places = (ids.flatten() == expert).nonzero()[:, 0]
        if short := -len(places) % 8:
            places = torch.cat([places, torch.full((short,), -1, device=ids.device)])
        found.append(places)
        blocks.extend([expert] * (len(places) // 8))
    return torch.cat(found), torch.tensor(blocks, device=ids.device)


@case(experts)
def experts_that_occur(x, up, down, weights, ids):
    out = torch.zeros_like(x)
    for expert in ids[:, 0].unique().tolist():
        mask = ids[:, 0] == expert
        out[mask] = (x[mask] @ up[expert].T)[:, :WIDTH]
    return out


# Distinct values, repeats and orders


def labelled(draw):
    return torch.randn(TOKENS, WIDTH), torch.randint(0, [9, 1, 999][draw % 3], (TOKENS,)) * 3 - 4


@case(labelled)
def centred_by_label(x, labels):
    found, inverse, counts = torch.unique(labels, return_inverse=True, return_counts=True)
    means = x.new_zeros(len(found), WIDTH).index_add_(0, inverse, x) / counts[:, None]
    runs = torch.unique_consecutive(labels, return_counts=True)[1]
    return x - means[inverse], found.sum() * runs.max()


@case(lambda draw: (torch.randn(TOKENS, WIDTH), routes(draw)[:, 0]))
def two_terms_for_each_group(x, labels):
    loss = x.new_zeros(())
    for label in labels.unique():
        rows = x[labels == label]
        loss = loss + (rows - rows.data.mean(0)).square().mean() - rows.mean()
    return loss


@case(lambda draw: (torch.randn(TOKENS, WIDTH), routes(draw)[:, 0] + 9 * (draw == 3)))
def one_hot_under_a_branch(x, labels):
    if labels.max() < EXPERTS:
        x = x * F.one_hot(labels, WIDTH)
    return x + 1


@case(lengths)
def repeated_by_lengths(x, sizes):
    positions = torch.cat([torch.arange(size, device=x.device) for size in sizes.tolist()])
    return x * positions[:, None] + x[:SEQUENCES].repeat_interleave(sizes, dim=0)


@case(packed_with_none_empty)
def ordered_in_sequences(x, starts):
    found, bounds = [], starts.cpu().numpy()
    for at in range(SEQUENCES):
        part = x[bounds[at] : bounds[at + 1], 0]
        values, places = part.topk(2)
        found.append(values * places + part.median() + part.flip(0)[0])
    return torch.stack(found)


@case(experts)
def experts_with_a_capacity(x, up, down, weights, ids):
    out, counts = torch.zeros_like(x), torch.bincount(ids[:, 0], minlength=EXPERTS)
    for expert in range(EXPERTS):
        tokens = (ids[:, 0] == expert).nonzero(as_tuple=True)[0][:14]
        out[tokens] += (x[tokens] @ up[expert].T)[:, :WIDTH] / counts[expert]
    return out


@case(packed)
def blocks_and_empty_rows(x, starts):
    mask, sums = x.new_zeros(TOKENS, TOKENS, dtype=torch.bool), torch.ones_like(x[:SEQUENCES])
    for at in range(SEQUENCES):
        start, end = starts[at], starts[at + 1]
        mask[start:end, start:end] = True
        if start == end:
            sums[at].zero_()
            continue
        sums[at] = x[start:end].sum(0) * divmod(at, 2)[1]
    return mask, sums


@case(masked)
def solved_where_regular(x, mask):
    matrices = (x.view(-1, 4, 4) / 8 + torch.eye(4, device=x.device)) * mask[:, None, None]
    out = torch.zeros_like(x[:, :4])
    out[mask] = torch.linalg.solve(matrices[mask], x[mask, :4])
    return out
