// A kernel that reads an FP8 or FP4 cache, or INT8's V, widens each key again for every query tile.
// Where there are many, kernels/common/widen.cu first makes a 16-bit copy in the workspace.
#pragma once

#include "dispatch/plan.h"
#include "kernels/common/widen.h"

namespace fmha::widening {

// Such a V is widened as fast as it is used. ops/forms.py gives its nodes no room for a copy.
constexpr int kNarrowInt8HeadSize = 64;

// Whether there is a copy that a context kernel could read, and room for it.
bool isPossible(const Problem& problem);

// What attention is then asked.
Problem widened(const Problem& problem);

// For the copy of this problem, and of any with smaller shapes.
size_t workspaceBytes(const Problem& problem);

double microseconds(const Problem& problem, const Device& device);

Plan plan(const Variant& kernel, const Problem& problem);

// Fills the argument, and returns the buffers of the widened problem.
AttentionBuffers bind(const Problem& problem, const AttentionBuffers& buffers, WidenParams& params);

}  // namespace fmha::widening
