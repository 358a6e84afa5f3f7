// KV splits in the gen family, for few query tiles over many keys. Each split is a row of the grid,
// and leaves its output and statistics in the workspace, for kernels/common/combine.cu.
#pragma once

#include "dispatch/problem.h"
#include "kernels/common/combine.h"
#include "kernels/common/tile.h"

namespace fmha::gen {

// As many as give each multiprocessor one block. Below 2, the variant does not serve the problem.
int kvSplitsOf(const Tile& tile, const Problem& problem, const Device& device);

// Points the output and lse into the workspace, with a batch axis of batch x splits. Returns the
// argument of the kernel that then writes the real output.
CombineParams divertOutput(int splits, AttentionShape& shape, AttentionBuffers& buffers);

}  // namespace fmha::gen
