"""How a step's matrix is spread over the registers of a block, or of a cluster."""

import itertools
from dataclasses import dataclass, replace

from kernelwright.compiler.target import Target

MAX_CLUSTER, MAX_ROWS = 8, 8
REGISTERS, OTHER_REGISTERS = 64 << 10, 56
"""Of an SM, and those that a thread needs beside the matrix and its sums."""


@dataclass(frozen=True)
class Spread:
    blocks: int
    """That share out the columns."""
    sharers: int
    """Lanes for each column."""
    rows: int
    """For each cluster."""
    ahead: int = 2
    """Steps whose inputs are loaded early."""

    def padded(self, width: int) -> int:
        return width + -width % max(4 * self.sharers, self.blocks * 32 // self.sharers)

    def threads(self, width: int) -> int:
        return self.padded(width) // self.blocks * self.sharers

    def registers(self, gates: int, width: int) -> int:
        return gates * (self.padded(width) // self.sharers + self.rows + self.ahead) + OTHER_REGISTERS

    def fits(self, gates: int, width: int, target: Target) -> bool:
        if not (1 <= self.rows <= min(self.sharers, MAX_ROWS) and self.sharers <= 32 and 1 <= self.ahead <= 8):
            return False
        if not 1 <= self.blocks <= (MAX_CLUSTER if target.clusters else 1):
            return False
        threads = self.threads(width) + -self.threads(width) % 128
        return threads <= 1024 and self.registers(gates, width) <= min(REGISTERS // threads, 255)

    def cycles(self, gates: int, width: int, rows: int, batch: int, target: Target) -> float:
        """Roughly, for a step: the instructions of the warps that share a scheduler, and the waits between them."""
        sms = target.sm_count if self.blocks == 1 else target.sm_count * 7 // 8  # clusters leave some unused
        turns = -(-batch * -(-rows // self.rows) // max(sms // self.blocks, 1))
        threads, rounds = self.threads(width), self.sharers.bit_length() - 1
        together = min(turns, max(REGISTERS // (threads * self.registers(gates, width)), 1))
        products = self.rows * self.padded(width) // self.sharers * max(gates + 0.25, 2)
        issued = -(-threads * together // 128) * (products + gates * (30 + 2 * (self.rows + rounds)))
        return -(-turns // together) * (issued + 150 + 25 * rounds + 400 * (self.blocks > 1))


def spreads(gates: int, width: int, target: Target) -> list[Spread]:
    every = itertools.starmap(Spread, itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16, 32), (1, 2, 4, 8)))
    found = (each for each in every if target.cuda_cpp and each.fits(gates, width, target))
    return [more if (more := replace(each, ahead=4)).fits(gates, width, target) else each for each in found]
