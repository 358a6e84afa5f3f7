#include "dispatch/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <set>

#include "dispatch/error.h"
#include "dispatch/family.h"

namespace fmha {
namespace {

constexpr int kMaxHeadSize = 256;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

void checkHeadSize(const char* name, int size, DType type) {
  const int step = 16 / sizeOf(type);
  if (size < step || size > kMaxHeadSize || size % step != 0) {
    fail(name, " is ", size, ", but ", nameOf(type), " attention takes multiples of ", step,
         " up to ", kMaxHeadSize, ": pad the heads, or leave this block unfused");
  }
}

// Kernels that are not `scored` take the maximum before they scale, and turn a hidden score into
// 0 by scaling -inf, so they need a scale that is a positive normal number.
bool needsScored(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  return problem.bias || problem.alibi || shape.softcap > 0 || !(shape.scale > 1e-30f);
}

bool serves(const Variant& variant, const Problem& problem) {
  const Tile& tile = variant.tile;
  return variant.family != Family::kPackMask && tile.type == problem.type &&
         tile.headSize >= problem.shape.headSize && tile.vHeadSize >= problem.shape.vHeadSize &&
         (tile.scored || !needsScored(problem));
}

bool isPreferred(const Variant& variant, const Preference& preference) {
  return (preference.family.empty() || preference.family == nameOf(variant.family)) &&
         (preference.kernel.empty() || preference.kernel == variant.name);
}

// Machine code runs on later SMs of its major version, except the gen family's, which is Hopper's.
bool runsOn(const Variant& image, int sm) {
  if (image.family == Family::kGen) return image.sm == sm;
  return image.sm <= sm && (image.ptx || image.sm / 10 == sm / 10);
}

std::string listImages(const Problem& problem) {
  std::map<std::string, std::set<std::string>> targets;
  for (const Variant& variant : variants()) {
    if (!serves(variant, problem)) continue;
    targets[nameOf(variant.family)].insert(concat(variant.ptx ? "PTX " : "SM ", variant.sm));
  }
  std::string text;
  for (const auto& [family, names] : targets) {
    text += concat(text.empty() ? "" : "; ", family, " for");
    for (const std::string& name : names) text += concat(" ", name, ",");
    text.pop_back();
  }
  return text.empty() ? "none" : text;
}

}  // namespace

const char* nameOf(Family family) {
  return family == Family::kGen ? "gen" : family == Family::kBert ? "bert" : "pack_mask";
}

Preference Preference::fromEnvironment() {
  Preference preference{environment("TRT_FMHA_FAMILY"), environment("TRT_FMHA_KERNEL")};
  if (!preference.family.empty() && preference.family != "bert" && preference.family != "gen") {
    fail("TRT_FMHA_FAMILY is '", preference.family, "': set it to bert or gen, or unset it");
  }
  if (const std::string sm = environment("TRT_FMHA_SM"); !sm.empty()) {
    if (sm.size() <= 3 && sm.find_first_not_of("0123456789") == std::string::npos) {
      preference.sm = std::stoi(sm);
    }
    if (preference.sm < 75) fail("TRT_FMHA_SM is '", sm, "': give an SM from 75 up, or unset it");
  }
  return preference;
}

void checkSupported(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  if (problem.type == DType::kF32) {
    fail("Q, K and V are float32: cast them to float16 or bfloat16, or quantise them to int8");
  }
  if (shape.heads < 1 || shape.kvHeads < 1 || shape.heads % shape.kvHeads != 0) {
    fail("num_heads is ", shape.heads, " and num_kv_heads is ", shape.kvHeads,
         ": give positive counts, the second a divisor of the first");
  }
  checkHeadSize("head_size", shape.headSize, problem.type);
  checkHeadSize("v_head_size", shape.vHeadSize, problem.type);
  if (!std::isfinite(shape.scale)) fail("scale is ", shape.scale, ": give a finite number");
  if (!std::isfinite(shape.softcap) || shape.softcap < 0) {
    fail("softcap is ", shape.softcap, ": give a positive number, or 0 for none");
  }
  if (problem.bias && shape.biasType != DType::kF32 &&
      (shape.biasType != problem.type || problem.type == DType::kInt8)) {
    fail("bias is ", nameOf(shape.biasType), " beside ", nameOf(problem.type),
         " queries: cast it to float32");
  }
  if (problem.offsets &&
      (problem.kvLengths || problem.keyMask || problem.packedMask || problem.bias)) {
    fail("q_offsets does not combine with kv_lengths, key_mask, mask_bits or bias: ",
         "pad the batch instead");
  }
}

std::vector<const Variant*> imagesFor(const Device& device, const Preference& preference) {
  const int sm = preference.sm == 0 ? device.sm : std::min(preference.sm, device.sm);
  const auto rank = [](const Variant& image) { return std::pair(!image.ptx, image.sm); };
  std::vector<const Variant*> images;
  for (const Variant& variant : variants()) {
    if (runsOn(variant, sm) && runsOn(variant, device.sm)) images.push_back(&variant);
  }
  // A family's images for the closest SM were tuned for it; older ones are only its fallback.
  std::map<Family, std::pair<bool, int>> best;
  for (const Variant* image : images) {
    best[image->family] = std::max(best[image->family], rank(*image));
  }
  const auto isFallback = [&](const Variant* image) { return rank(*image) < best[image->family]; };
  images.erase(std::remove_if(images.begin(), images.end(), isFallback), images.end());
  return images;
}

std::vector<Plan> candidatePlans(const Problem& problem, const Device& device,
                                 const Preference& preference) {
  checkSupported(problem);
  Device assumed = device;
  if (preference.sm != 0 && preference.sm < device.sm) {
    assumed.sharedPerBlock =
        std::min(device.sharedPerBlock, typicalDevice(preference.sm).sharedPerBlock);
  }
  std::vector<Plan> plans;
  for (const Variant* variant : imagesFor(device, preference)) {
    if (!serves(*variant, problem) || !isPreferred(*variant, preference)) continue;
    const auto plan = variant->family == Family::kGen ? gen::plan(*variant, problem, assumed)
                                                      : bert::plan(*variant, problem, assumed);
    if (plan && plan->sharedBytes <= static_cast<unsigned>(assumed.sharedPerBlock)) {
      plans.push_back(*plan);
    }
  }
  std::stable_sort(plans.begin(), plans.end(),
                   [](const Plan& a, const Plan& b) { return a.microseconds < b.microseconds; });
  return plans;
}

Plan choosePlan(const Problem& problem, const Device& device, const Preference& preference) {
  const std::vector<Plan> plans = candidatePlans(problem, device, preference);
  if (!plans.empty()) return plans.front();
  std::string forced;
  if (!preference.family.empty()) forced += concat(", TRT_FMHA_FAMILY=", preference.family);
  if (!preference.kernel.empty()) forced += concat(", TRT_FMHA_KERNEL=", preference.kernel);
  if (preference.sm != 0) forced += concat(", TRT_FMHA_SM=", preference.sm);
  fail("no kernel runs ", describe(problem), " on SM ", device.sm, " with ", device.sharedPerBlock,
       " bytes of shared memory", forced,
       ". Kernels for this type and head size: ", listImages(problem), ". ",
       !forced.empty() ? "Unset the variables above"
       : problem.type == DType::kBF16 && device.sm < 80
           ? "Use float16: bfloat16 needs SM 80"
           : "Rebuild with this SM in TRT_FMHA_ARCHS, or split a very large batch");
}

std::string describe(const Plan& plan) {
  const Variant& variant = *plan.variant;
  return concat(variant.name, variant.ptx ? " (PTX " : " (SM ", variant.sm, "), ", plan.blocks,
                " blocks of ", plan.threads, " threads, ", plan.sharedBytes,
                " bytes of shared memory, about ", std::round(plan.microseconds * 10) / 10, " us");
}

}  // namespace fmha
