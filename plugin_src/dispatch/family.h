// What a kernel family gives the dispatcher and the runner.
#pragma once

#include <optional>

#include "base/error.h"
#include "dispatch/plan.h"

namespace fmha {

constexpr int kCounters = 1024;

// A kernel's single parameter, as bytes.
struct KernelArgument {
  alignas(64) unsigned char bytes[1536];
};

// A workspace is this much larger than its contents, which start on a multiple of it.
constexpr int kWorkspaceAlignment = 256;

inline char* alignedWorkspace(void* workspace) {
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  if (address == 0) fail("the workspace is null: give the bytes that getWorkspaceSize asks for");
  return reinterpret_cast<char*>(ceilDiv<uintptr_t>(address, kWorkspaceAlignment) *
                                 kWorkspaceAlignment);
}

// plan(): the variant has the problem's type, fits its head sizes, has score modification if that
// is needed and suits the device's SM. Returns nothing if it still cannot serve. The dispatcher
// checks that the shared memory fits.
//
// bind(): fills the argument. It is called again only when the problem or an address changes.
// `counter` is the first of kCounters device words that are zero before each launch; a kernel must
// leave them so.

namespace gen {
std::optional<Plan> plan(const Variant& variant, const Problem& problem, const Device& device);
void bind(const Plan& plan, const Problem& problem, const Device& device,
          const AttentionBuffers& buffers, uint32_t* counter, KernelArgument& argument);
size_t workspaceBytes(const Problem& problem);
}  // namespace gen

namespace bert {
std::optional<Plan> plan(const Variant& variant, const Problem& problem, const Device& device);
void bind(const Plan& plan, const Problem& problem, const Device& device,
          const AttentionBuffers& buffers, uint32_t* counter, KernelArgument& argument);
}  // namespace bert

namespace decode {
std::optional<Plan> plan(const Variant& variant, const Problem& problem, const Device& device,
                         const Split& forced);
void bind(const Plan& plan, const Problem& problem, const Device& device,
          const AttentionBuffers& buffers, uint32_t* counter, KernelArgument& argument);
size_t workspaceBytes(const Problem& problem);
}  // namespace decode

}  // namespace fmha
