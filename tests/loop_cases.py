"""Loops over time as people write them. Each takes `x` and `y` as (batch, steps, width), and `h` as (batch, width)."""

import torch
import torch.nn.functional as F

ROLLED, ON_HOST, UNROLLED = {}, {}, {}


def among(table):
    return lambda function: table.setdefault(function.__name__, function)


@among(ROLLED)
def gated_average(x, y, h):
    outputs = []
    for t in range(x.shape[1]):
        gate = y[:, t].sigmoid()
        h = gate * h + (1 - gate) * x[:, t]
        outputs.append(h)
    return torch.stack(outputs, 1), h


@among(ROLLED)
def delta_rule(x, y, h):
    state, out = h[:, :, None] * h[:, None, :], torch.empty_like(x)
    for t in range(x.shape[1]):
        key = F.normalize(x[:, t], dim=-1)
        error = y[:, t] - (state * key[..., None]).sum(1)
        state = 0.9 * state + key[..., None] * error[:, None]
        out[:, t] = torch.einsum("bk,bkv->bv", x[:, t], state)
    return out, state


@among(ROLLED)
def chunks_with_a_short_last_one(x, y, h):
    x, y, size = x.repeat(1, 9, 2)[:, 3:] / 8, y.repeat(1, 9, 2)[:, 3:], 9
    state, out = x.new_zeros(len(x), x.shape[2], y.shape[2]), torch.empty_like(y)
    for start in range(0, x.shape[1], size):
        end = min(start + size, x.shape[1])
        out[:, start:end] = new = y[:, start:end] - x[:, start:end] @ state
        state = state * 0.5 + x[:, start:end].mT @ new
    return out, state


@among(ROLLED)
def heads_with_a_normaliser(x, y, h):
    q, v = x.unflatten(2, (2, -1)).exp(), y.unflatten(2, (2, -1))
    memory, outputs = (v.new_zeros(*v[:, 0].shape, v.shape[3]), q[:, 0] * 0), []
    for query, value in zip(q.unbind(1), v.unbind(1), strict=True):
        memory = memory[0] + query[..., None] * value[..., None, :], memory[1] + query
        read = (query[..., None, :] @ memory[0]) / (query * memory[1]).sum(-1)[..., None, None]
        outputs.append(read.flatten(1)[:, None])
    return torch.cat(outputs, 1)


@among(ROLLED)
def backwards_from_the_next_row(x, y, h):
    returns = x.clone()
    for t in reversed(range(x.shape[1] - 1)):
        returns[:, t] += y[:, t].tanh() * returns[:, t + 1]
    return returns


@among(ROLLED)
def changes_its_arguments(x, y, h):
    total = torch.zeros_like(h)
    for t, row in enumerate(x.transpose(0, 1)):
        h.mul_(0.5).add_(row)
        total += h
        y[..., t, :].copy_(total)
    return total


@among(ROLLED)
def first_step_differs(x, y, h):
    best, outputs = None, []
    for t in range(x.shape[1]):
        best = x.select(1, t) if best is None else torch.maximum(best.amax(1, keepdim=True) - 1, x[:, t]) + y[:, -t]
        outputs.append(best * 2)
    return torch.stack(outputs), outputs[-1] + t, len(outputs)


@among(ROLLED)
def two_steps_back(x, y, h):
    previous = h * 0
    for t in range(1, x.shape[1] - 1):
        previous, h = h, 0.5 * h - 0.25 * previous + x[:, t - 1 : t + 2].mean(1)
    return h + previous


@among(ROLLED)
def cell(x, y, h):
    matrix, memory, outputs = torch.cat([y[0, : h.shape[1]], y[1, : h.shape[1]]], 1) / 4, h * 2, []
    for t in range(x.shape[1]):
        gate, new = (h @ matrix + x[:, t].repeat(1, 2)).chunk(2, 1)
        memory = gate.sigmoid() * memory + new.tanh()
        h = memory.tanh()
        outputs.append(h @ matrix)
    return torch.stack(outputs), memory


@among(ROLLED)
def gates_of_a_concatenation(x, y, h):
    weights = [each[: h.shape[1] * 2].T / 4 for each in y[:2]]
    for t in range(x.shape[1]):
        both = torch.cat([x[:, t], h], 1)
        keep = F.linear(both, weights[0], y[2, 0]).sigmoid()
        h = keep * h + (1 - keep) * F.linear(both, weights[1]).tanh()
    return h


@among(ROLLED)
def running_mean(x, y, h):
    means = [h]
    for t in range(x.shape[1]):
        h = (t * h + x[:, t]) / (t + 1) + 0.9**t
        means.append(h)
    return torch.stack(means[::-1], -1)


@among(ROLLED)
def names_what_it_fills(x, y, h):
    for t in range(x.shape[1]):
        filled = y
        y[:, t] = h = h * 0.5 + x[:, t]
    return filled + 1


@among(ROLLED)
def two_layers(x, y, h):
    for layer in range(2):
        outputs, state = [], h
        for t in range(x.shape[1]):
            state = (state * y[:, layer] + x[:, t]).tanh()
            outputs.append(state)
        x = torch.stack(outputs, 1)
    return x


@among(ON_HOST)
def stencil(x, y, h, rate):
    outputs = []
    for t in range(x.shape[1]):
        h = (h.roll(1, 1) + h.cumsum(0)).sin() * rate / 4 + x[:, t].exp() * y[0, 0]
        outputs.append(h * 2)
    return torch.stack(outputs), h


@among(ON_HOST)
def best_paths(x, y, h, rate):
    choices, count = [], torch.zeros(len(h), dtype=torch.long, device=h.device)
    for t in range(x.shape[1]):
        h, choice = (h[:, :, None] + y[0, : h.shape[1]]).max(1)
        h, count = h.sort().values + x[:, t], count + choice[:, 0]
        choices.append(choice)
    return torch.stack(choices), count


@among(UNROLLED)
def reads_all_that_it_wrote(x, y, h):
    out = torch.zeros_like(x)
    for t in range(x.shape[1]):
        out[:, t] = out.mean(1) + x[:, t]
    return out


@among(UNROLLED)
def reads_two_rows_back(x, y, h):
    for t in range(2, x.shape[1]):
        x[:, t] += x[:, t - 2]
    return x


@among(UNROLLED)
def appends_what_it_changes(x, y, h):
    outputs = []
    for t in range(x.shape[1]):
        h += x[:, t]
        outputs.append(h)
    return torch.stack(outputs)


@among(UNROLLED)
def one_tensor_by_two_names(x, y, h):
    other = h
    for t in range(x.shape[1]):
        h += x[:, t]
        y[:, t] = other
    return other


@among(UNROLLED)
def writes_to_a_view_of_what_it_reads(x, y, h):
    column = h[:, 0]
    for t in range(x.shape[1]):
        y[:, t] = h
        column.add_(x[:, t, 0])
    return y


@among(UNROLLED)
def writes_to_the_last_item(x, y, h):
    outputs = []
    for t in range(x.shape[1]):
        h = h + x[:, t]
        outputs.append(h)
    h.zero_()
    return torch.stack(outputs)


@among(UNROLLED)
def writes_through_the_last_view(x, y, h):
    for t in range(x.shape[1]):
        row = x[:, t]
        h = h + row
    row.zero_()
    return h


@among(UNROLLED)
def counts_and_alternates(x, y, h):
    count = 0
    for t in range(x.shape[1]):
        count += 1
        h = h + x[:, t] / count if t % 2 else h * 0.5
    return h, count


@among(UNROLLED)
def grows(x, y, h):
    for t in range(x.shape[1]):
        h = torch.cat([h, x[:, t, :1]], 1)
    return h
