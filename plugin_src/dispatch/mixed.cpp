#include "dispatch/mixed.h"

#include <algorithm>
#include <optional>

#include "dispatch/decode_cost.h"

namespace fmha {
namespace {

// Beside a prompt, a sequence decodes if it has at most this many rows for each key head.
constexpr int kFewRows = 32;

bool decodes(const Plan& plan) { return plan.variant->family == Family::kDecode; }

std::optional<Share> cheapest(const Problem& problem, const Device& device,
                              const Preference& preference, bool decoding) {
  for (const Plan& plan : candidatePlans(problem, device, preference)) {
    if (decodes(plan) == decoding) return Share{problem, plan};
  }
  return std::nullopt;
}

bool mayBeMixed(const Share& whole, const Device& device) {
  const Problem& problem = whole.problem;
  const AttentionShape& shape = problem.shape;
  if (!problem.paged || !problem.offsets || shape.batch < 2) return false;
  if (shape.kvLen <= decode::kUnsplitKeys) return false;
  // A decode kernel keeps any prompt that is too short to occupy a context kernel.
  const int longest = shape.qLen - (shape.batch - 1);
  const int64_t tiles = int64_t{shape.heads} * ceilDiv(longest, decode::kContextRows);
  return longest > decode::kFewQueries &&
         (!decodes(whole.plan) || 2 * tiles >= device.multiprocessors);
}

}  // namespace

std::vector<Share> chooseShares(const Problem& problem, const Device& device,
                                const Preference& preference) {
  const Share whole{attentionOf(problem), choosePlan(problem, device, preference)};
  if (!mayBeMixed(whole, device)) return {whole};
  const AttentionShape& shape = problem.shape;
  const bool allMayDecode = shape.qLen <= int64_t{shape.batch} * decode::kFewQueries;
  Problem few = problem, many = problem;
  few.shape.mostQueries =
      allMayDecode ? decode::kFewQueries : ceilDiv(kFewRows, shape.heads / shape.kvHeads);
  many.shape.leastQueries = few.shape.mostQueries + 1;
  const auto context = cheapest(many, device, preference, false);
  const auto decoding = cheapest(few, device, preference, true);
  if (!context || !decoding) return {whole};
  return {*context, *decoding};
}

}  // namespace fmha
