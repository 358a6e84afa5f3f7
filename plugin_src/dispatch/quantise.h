// Block scales on the fly: kernels/quantise fills the workspace, and attention reads it from there.
// Every function takes a problem with `quantize`.
#pragma once

#include "dispatch/family.h"

namespace fmha::quantise {

// The problem that is left for attention.
Problem blockScaled(const Problem& problem);

// For this problem and any with smaller shapes.
size_t workspaceBytes(const Problem& problem);

// Throws Error if there is no kernel.
Plan plan(const Problem& problem, const Device& device);

// As in family.h. Returns the buffers of blockScaled().
AttentionBuffers bind(const Plan& plan, const Problem& problem, const Device& device,
                      const AttentionBuffers& buffers, uint32_t* counter, KernelArgument& argument);

}  // namespace fmha::quantise
