"""Every pass from graph to graph, in the order that they run."""

from kernelwright.compiler.passes.attention import fuse_attention
from kernelwright.compiler.passes.block_scales import join_blocks
from kernelwright.compiler.passes.cache_writes import write_caches_in_place
from kernelwright.compiler.passes.calls import write_out_calls
from kernelwright.compiler.passes.chains import reassociate_chains
from kernelwright.compiler.passes.complex_parts import split_complex
from kernelwright.compiler.passes.fft import unfuse_ffts
from kernelwright.compiler.passes.group_norms import sum_channels_first, sum_patches
from kernelwright.compiler.passes.grouped_mm import tile_grouped_matmuls
from kernelwright.compiler.passes.hidden_keys import pass_on_hidden_nans
from kernelwright.compiler.passes.in_place import scatter_in_place
from kernelwright.compiler.passes.integers import narrow_integers
from kernelwright.compiler.passes.joined_scatters import join_scatters
from kernelwright.compiler.passes.linear_attention import chunk_linear_attention
from kernelwright.compiler.passes.maxima import shorten_pools
from kernelwright.compiler.passes.operands import mark_rescaled
from kernelwright.compiler.passes.packed_attention import place_packed_attention
from kernelwright.compiler.passes.padded_sums import pad_reductions
from kernelwright.compiler.passes.padding import skip_dead_rows, skip_dead_rows_on_cpu
from kernelwright.compiler.passes.permutations import use_permutations
from kernelwright.compiler.passes.positions import fold_positions
from kernelwright.compiler.passes.quantised import offer_quantised_matmuls, widen_quantised_matmuls
from kernelwright.compiler.passes.row_chunks import chunk_logits
from kernelwright.compiler.passes.scans import widen_spread_scans
from kernelwright.compiler.passes.scatters import write_out_scatters
from kernelwright.compiler.passes.siblings import merge_siblings
from kernelwright.compiler.passes.slices import split_sliced_matmuls
from kernelwright.compiler.passes.small_matrices import write_out_small_matrices
from kernelwright.compiler.passes.sorts import topk_by_sorting, write_out_sorts
from kernelwright.compiler.passes.stacks import reduce_stacks
from kernelwright.compiler.passes.structure import use_structure
from kernelwright.compiler.passes.sums import move_sums
from kernelwright.compiler.passes.topk import narrow_topk, route_by_ranks, topk_by_ranks
from kernelwright.compiler.passes.unread_lookups import drop_unread_lookups
from kernelwright.compiler.passes.upsampling import convolve_before_upsampling
from kernelwright.compiler.templates.conv.pools import mark_pools
from kernelwright.compiler.templates.gemm.prepacking import mark_constant
from kernelwright.compiler.templates.gemm.reduction_epilogue import mark_reduced
from kernelwright.compiler.templates.gemv.template import mark_decoding
from kernelwright.compiler.templates.loop.expanding import (
    keep_long_loops_on_chip,
    keep_short_loops_on_chip,
    unroll_loops,
)
from kernelwright.compiler.templates.low_rank.folding import fold_thin_products
from kernelwright.compiler.templates.recurrent.layers import write_out_recurrent_layers
from kernelwright.compiler.templates.recurrent.rolling import roll_loops, roll_loops_on_cpu

PASSES = (
    keep_long_loops_on_chip,
    keep_short_loops_on_chip,
    unroll_loops,
    place_packed_attention,
    drop_unread_lookups,
    chunk_logits,
    write_caches_in_place,
    widen_spread_scans,
    split_complex,
    write_out_calls,
    use_permutations,
    tile_grouped_matmuls,
    write_out_scatters,
    join_scatters,
    write_out_small_matrices,
    offer_quantised_matmuls,
    widen_quantised_matmuls,
    write_out_sorts,
    topk_by_sorting,
    chunk_linear_attention,
    reassociate_chains,
    route_by_ranks,
    topk_by_ranks,
    narrow_topk,
    unfuse_ffts,
    fold_positions,
    join_blocks,
    reduce_stacks,
    move_sums,
    shorten_pools,
    convolve_before_upsampling,
    sum_patches,
    sum_channels_first,
    use_structure,
    fuse_attention,
    fold_thin_products,
    split_sliced_matmuls,
    merge_siblings,
    roll_loops,
    roll_loops_on_cpu,
    write_out_recurrent_layers,
    narrow_integers,
    pad_reductions,
    scatter_in_place,
    mark_decoding,
    mark_reduced,
    mark_rescaled,
    mark_constant,
    mark_pools,
    skip_dead_rows,
    skip_dead_rows_on_cpu,
    pass_on_hidden_nans,
)
