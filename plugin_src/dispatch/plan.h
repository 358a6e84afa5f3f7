// The dispatcher: a pure function from a problem and a device to a launch plan or a refusal.
#pragma once

#include <string>
#include <vector>

#include "dispatch/problem.h"
#include "dispatch/variant.h"

namespace fmha {

// How the decode family and the GEMM deal out their work; see their config.h.
struct Split {
  int count = 0;           // of decode's KV splits, or of the GEMM's persistent clusters
  int ranks = 1;           // blocks of a cluster, which share out the keys or the depth
  bool multicast = false;  // instead, a cluster is two tiles that share their loads

  int clusterSize() const { return multicast ? 2 : ranks; }
};

struct Plan {
  const Variant* variant = nullptr;
  unsigned blocks = 0;
  unsigned threads = 0;
  unsigned sharedBytes = 0;
  double microseconds = 0;  // the cost model's estimate
  Split split{};
  // Rows of the grid, each of `blocks` blocks. In the gen family they share out V's columns, or
  // keys.
  unsigned parts = 1;
  bool early = false;   // the kernel may start while the one before it still runs
  bool widens = false;  // the kernel reads the copy that widening.h makes first
};

// Narrows the choice. Empty strings leave it free.
struct Preference {
  std::string family;  // TRT_FMHA_FAMILY: "bert", "gen" or "decode"
  std::string kernel;  // TRT_FMHA_KERNEL: a variant's name
  int sm = 0;          // TRT_FMHA_SM: choose as if on this older SM, and run its PTX
  Split split{};       // TRT_FMHA_SPLIT: "count,ranks" or "count,pair"; free while the count is 0

  static Preference fromEnvironment();
};

// Throws Error, with the accepted values, if no shapes or GPU could make this problem run. Reads
// the type, head counts, head sizes and options only, so it serves before lengths are known.
void checkSupported(const Problem& problem);

// What the attention kernel is asked, and so what plans are for: the problem itself, unless it has
// `quantize`.
Problem attentionOf(const Problem& problem);

// The embedded kernels that the device should use: of each family, the machine code of the closest
// SM that it can run, or else the newest PTX.
std::vector<const Variant*> imagesFor(const Device& device, const Preference& preference = {});

// Cheapest first. Plans of equal cost keep their order.
void sortByCost(std::vector<Plan>& plans);

// Every plan that can run the problem, cheapest first.
std::vector<Plan> candidatePlans(const Problem& problem, const Device& device,
                                 const Preference& preference = {});

// The cheapest plan. On a miss, throws Error listing what was asked and what exists.
Plan choosePlan(const Problem& problem, const Device& device, const Preference& preference = {});

// Enough for every plan of the problem, and of any with smaller shapes, on any GPU.
size_t workspaceBytes(const Problem& problem);

// The part of it that the attention kernels themselves use.
size_t attentionWorkspaceBytes(const Problem& problem);

std::string describe(const Plan& plan);

}  // namespace fmha
