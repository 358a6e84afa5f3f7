#include "dispatch/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>

#include "base/error.h"
#include "dispatch/decode_cost.h"
#include "dispatch/family.h"
#include "dispatch/quantise.h"
#include "dispatch/widening.h"
#include "kernels/decode/config.h"
#include "kernels/gen/config.h"
#include "kernels/quantise/config.h"

namespace fmha {
namespace {

constexpr int kMaxHeadSize = 512, kMaxQuantisedHeadSize = 256;
constexpr int kMaxLatentHeadSize = 576, kMaxLatentVHeadSize = 512;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

void checkHeadSize(const char* name, int size, const Problem& problem, int largest) {
  const DType type = problem.quantize ? DType::kInt8 : problem.kvType;
  const int multiple = 16 / sizeOf(type);
  if (size < multiple || size > largest || size % multiple != 0) {
    fail(name, " is ", size, ", but ", nameOf(type), " attention takes multiples of ", multiple,
         " up to ", largest, ": ", size > largest ? "" : "pad the heads, or ",
         "leave this block unfused");
  }
}

// Kernels without score modification take the maximum before they scale, and turn a hidden score
// into 0 by scaling -inf, so they need a scale that is a positive normal number.
bool needsScoreMod(const Problem& problem) {
  const AttentionShape& shape = problem.shape;
  return problem.bias || problem.alibi || shape.softcap > 0 || !(shape.scale > 1e-30f);
}

bool takesQueries(const Variant& variant, DType type) {
  return variant.family == Family::kDecode ? decode::takesQueries(variant.tile, type)
                                           : variant.tile.type == type;
}

// Of V, which the variant can cover.
int columnsOf(const Variant& variant) {
  const Tile& tile = variant.tile;
  return variant.family == Family::kGen && gen::splitsColumns(tile) ? tile.headSize
                                                                    : tile.vHeadSize;
}

bool readsDeviceScales(const Variant& variant) {
  return !is16Bit(variant.tile.kvType) ||
         (variant.family == Family::kGen && variant.tile.options & gen::kDeviceScales);
}

bool serves(const Variant& variant, const Problem& problem) {
  const Tile& tile = variant.tile;
  return isAttention(variant.family) && takesQueries(variant, problem.type) &&
         tile.kvType == problem.kvType && tile.headSize >= problem.shape.headSize &&
         (variant.family == Family::kDecode ||
          (columnsOf(variant) >= problem.shape.vHeadSize && !problem.treeMask)) &&
         (tile.scoreMod || !needsScoreMod(problem)) &&
         (!problem.deviceScales || readsDeviceScales(variant));
}

bool isPreferred(const Variant& variant, const Preference& preference) {
  return (preference.family.empty() || preference.family == nameOf(variant.family)) &&
         (preference.kernel.empty() || preference.kernel == variant.name);
}

// Machine code runs on later SMs of its major version, except the gen family's, which is Hopper's.
// Nor is it promised to pass between Orin, which is a Tegra, and other GPUs.
bool runsOn(const Variant& image, int sm) {
  constexpr int kOrin = 87;
  if (image.family == Family::kGen) return image.sm == sm;
  if (!image.ptx && (image.sm == kOrin || sm == kOrin)) return image.sm == sm;
  return image.sm <= sm && (image.ptx || image.sm / 10 == sm / 10);
}

std::optional<Plan> planOf(const Variant& variant, const Problem& problem, const Device& device,
                           const Preference& preference) {
  if (variant.family == Family::kDecode) {
    return decode::plan(variant, problem, device, preference.split);
  }
  const auto plan = variant.family == Family::kGen ? gen::plan : bert::plan;
  return plan(variant, withHeadsAsQueries(problem), device);
}

bool hasImage(const std::vector<const Variant*>& images, Family family) {
  return std::any_of(images.begin(), images.end(),
                     [&](const Variant* image) { return image->family == family; });
}

Split readSplit(const std::string& text) {
  Split split;
  char kind[8] = {}, rest = 0;
  if (std::sscanf(text.c_str(), "%4d,%4s%c", &split.count, kind, &rest) == 2 && split.count > 0) {
    split.multicast = kind == std::string("pair");
    if (split.multicast) return split;
    for (split.ranks = 1; split.ranks <= decode::kMaxRanks; ++split.ranks) {
      if (kind == std::to_string(split.ranks)) return split;
    }
  }
  fail("TRT_FMHA_SPLIT is '", text, "': give the number of splits and 1 to ", decode::kMaxRanks,
       " ranks, as in '4,8', or that number and 'pair', or unset it");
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

const char* remedyFor(const Problem& problem, const Device& device) {
  if (problem.type == DType::kBF16 && device.sm < 80) return "Use float16: bfloat16 needs SM 80";
  if (device.sm != 90 && (problem.quantize || problem.isBlockScaled())) {
    return "Use float16 or bfloat16 without block scales: those need Hopper (SM 90)";
  }
  if (device.sm < 80 && problem.isQuantised()) return "Use float16: FP8 and FP4 need SM 80";
  if (device.sm < 80 && std::max(problem.shape.headSize, problem.shape.vHeadSize) > 256) {
    return "Leave this block unfused, with rewrite --skip: heads above 256 need SM 80";
  }
  return "Rebuild with this SM in TRT_FMHA_ARCHS, or split a very large batch";
}

}  // namespace

const char* nameOf(Family family) {
  constexpr const char* kNames[] = {"gen",       "bert",       "decode",   "gemm",    "pack_mask",
                                    "kv_append", "qkv_append", "quantise", "combine", "widen"};
  return kNames[static_cast<int>(family)];
}

Preference Preference::fromEnvironment() {
  Preference preference{environment("TRT_FMHA_FAMILY"), environment("TRT_FMHA_KERNEL")};
  if (!preference.family.empty() && preference.family != "bert" && preference.family != "gen" &&
      preference.family != "decode") {
    fail("TRT_FMHA_FAMILY is '", preference.family,
         "': set it to bert, gen or decode, or unset it");
  }
  if (const std::string sm = environment("TRT_FMHA_SM"); !sm.empty()) {
    if (sm.size() <= 3 && sm.find_first_not_of("0123456789") == std::string::npos) {
      preference.sm = std::stoi(sm);
    }
    if (preference.sm < 75) fail("TRT_FMHA_SM is '", sm, "': give an SM from 75 up, or unset it");
  }
  if (const std::string split = environment("TRT_FMHA_SPLIT"); !split.empty()) {
    preference.split = readSplit(split);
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
  if (problem.quantize || problem.isBlockScaled()) {
    if (problem.offsets || problem.paged || problem.treeMask || problem.latent) {
      fail("q_offsets, page_table, tree_mask and V inside K are not for block scales: ",
           "leave out q_block, k_block and v_block, and use 16 bits or FP8");
    }
  }
  if (problem.quantize &&
      std::max(shape.blocks.qShift, shape.blocks.kShift) > quantise::kMostTokenShift) {
    fail("q_block is ", 1 << shape.blocks.qShift, " and k_block is ", 1 << shape.blocks.kShift,
         ": give at most ", 1 << quantise::kMostTokenShift, " to quantise on the fly");
  }
  if (problem.type == DType::kInt8 && (problem.paged || problem.treeMask || problem.latent)) {
    fail("page_table, tree_mask and V inside K are not for int8: use float16 or bfloat16");
  }
  const int largest =
      is16Bit(problem.kvType) && !problem.quantize ? kMaxHeadSize : kMaxQuantisedHeadSize;
  checkHeadSize("head_size", shape.headSize, problem,
                problem.latent ? kMaxLatentHeadSize : largest);
  checkHeadSize("v_head_size", shape.vHeadSize, problem,
                problem.latent ? std::min(kMaxLatentVHeadSize, shape.headSize) : largest);
  if (!std::isfinite(shape.scale)) fail("scale is ", shape.scale, ": give a finite number");
  if (!std::isfinite(shape.softcap) || shape.softcap < 0) {
    fail("softcap is ", shape.softcap, ": give a positive number, or 0 for none");
  }
  if (problem.bias && shape.biasType != DType::kF32 &&
      (shape.biasType != problem.type || !is16Bit(problem.type))) {
    fail("bias is ", nameOf(shape.biasType), " beside ", nameOf(problem.type),
         " queries: cast it to float32");
  }
  if (problem.offsets && (problem.packedMask || problem.treeMask ||
                          (problem.paged ? problem.keyMask || problem.bias : problem.kvLengths))) {
    fail("q_offsets does not combine with mask_bits or tree_mask, with kv_lengths only beside ",
         "page_table, and with key_mask or bias only without it: pad the batch instead");
  }
}

Problem attentionOf(const Problem& problem) {
  return problem.quantize ? quantise::blockScaled(problem) : problem;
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

void sortByCost(std::vector<Plan>& plans) {
  std::stable_sort(plans.begin(), plans.end(),
                   [](const Plan& a, const Plan& b) { return a.microseconds < b.microseconds; });
}

std::vector<Plan> candidatePlans(const Problem& asked, const Device& device,
                                 const Preference& preference) {
  checkSupported(asked);
  const Problem problem = attentionOf(asked);
  Device assumed = device;
  if (preference.sm != 0 && preference.sm < device.sm) {
    assumed.sharedPerBlock =
        std::min(device.sharedPerBlock, typicalDevice(preference.sm).sharedPerBlock);
  }
  std::vector<Plan> plans;
  const std::vector<const Variant*> images = imagesFor(device, preference);
  const auto addPlans = [&](const Problem& own, bool decoding) {
    for (const Variant* variant : images) {
      if ((variant->family == Family::kDecode) != decoding) continue;
      if (!serves(*variant, own) || !isPreferred(*variant, preference)) continue;
      const auto plan = planOf(*variant, own, assumed, preference);
      if (plan && plan->sharedBytes <= static_cast<unsigned>(assumed.sharedPerBlock)) {
        plans.push_back(*plan);
      }
    }
  };
  addPlans(problem, false);
  const size_t direct = plans.size();
  if (widening::isPossible(problem) && hasImage(images, Family::kWiden)) {
    addPlans(widening::widened(problem), false);
    for (size_t n = direct; n < plans.size(); ++n) {
      plans[n].widens = true;
      plans[n].microseconds += widening::microseconds(problem, device);
    }
  }
  // The decode family competes where it has few queries. The others' estimates are for keys that
  // were just written, so beside it they are charged for fetching a cache from memory.
  if (const size_t others = plans.size(); direct == 0 || decode::hasFewQueries(problem, device)) {
    addPlans(problem, true);
    const double reading = plans.size() > others ? decode::readingMicroseconds(problem, device) : 0;
    for (size_t n = 0; n < others; ++n) {
      plans[n].microseconds = decode::besideReading(plans[n].microseconds, reading);
    }
  }
  // PTX may be too new for a driver that loads the machine code. If nothing else serves the
  // problem it stays, and loading it names the driver that is needed.
  const auto isTooNew = [&](const Plan& plan) { return plan.variant->driver.cuda > device.cuda; };
  if (!std::all_of(plans.begin(), plans.end(), isTooNew)) {
    plans.erase(std::remove_if(plans.begin(), plans.end(), isTooNew), plans.end());
  }
  sortByCost(plans);
  return plans;
}

Plan choosePlan(const Problem& problem, const Device& device, const Preference& preference) {
  const std::vector<Plan> plans = candidatePlans(problem, device, preference);
  if (!plans.empty()) return plans.front();
  std::string forced;
  if (!preference.family.empty()) forced += concat(", TRT_FMHA_FAMILY=", preference.family);
  if (!preference.kernel.empty()) forced += concat(", TRT_FMHA_KERNEL=", preference.kernel);
  if (preference.sm != 0) forced += concat(", TRT_FMHA_SM=", preference.sm);
  if (preference.split.count != 0) forced += ", TRT_FMHA_SPLIT";
  fail("no kernel runs ", describe(problem), " on SM ", device.sm, " with ", device.sharedPerBlock,
       " bytes of shared memory", forced,
       ". Kernels for this type and head size: ", listImages(attentionOf(problem)), ". ",
       forced.empty() ? remedyFor(problem, device) : "Unset the variables above");
}

size_t workspaceBytes(const Problem& problem) {
  if (problem.quantize) return quantise::workspaceBytes(problem);
  return attentionWorkspaceBytes(problem) + widening::workspaceBytes(problem);
}

size_t attentionWorkspaceBytes(const Problem& problem) {
  return std::max(gen::workspaceBytes(problem), decode::workspaceBytes(problem));
}

std::string describe(const Plan& plan) {
  const Variant& variant = *plan.variant;
  const Split& split = plan.split;
  const std::string splits = split.count == 0 ? ""
                                              : concat(split.count, " splits of ", split.ranks,
                                                       split.multicast ? " in pairs, " : ", ");
  return concat(variant.name, variant.ptx ? " (PTX " : " (SM ", variant.sm, "), ", splits,
                plan.widens ? "after widening, " : "", plan.blocks * plan.parts, " blocks of ",
                plan.threads, " threads, ", plan.sharedBytes, " bytes of shared memory, about ",
                std::round(plan.microseconds * 10) / 10, " us");
}

}  // namespace fmha
