"""The greedy choice of a token, as the end of a decoding step."""

import math
from dataclasses import replace

import torch

from kernelwright.compiler.ir import build
from kernelwright.compiler.ir.graph import Graph, Input, Node, own_index

RUN = 1024


def with_greedy_tokens(graph: Graph, tokens: Input) -> Graph:
    """It leaves in `tokens` the place of the largest logit of each row of its output, found in two stages."""
    logits: Node = graph.outputs[0]
    batch, count = tokens.shape[0], logits.numel // tokens.shape[0]
    runs = -(-count // RUN)
    padded = build.pad(build.reshape(logits, (batch, count)), [0, 0], [0, runs * RUN - count], -math.inf)
    cut = build.reshape(padded, (batch, runs, RUN))
    _, run, place = own_index(cut.shape)
    places = build.reduce("argmax", cut, [2], build.position(cut.shape, run * RUN + place))
    best = build.reduce("argmax", build.reduce("max", cut, [2]), [1], places)
    return replace(graph, updates={**graph.updates, tokens: build.cast(build.reshape(best, tokens.shape), torch.int64)})
