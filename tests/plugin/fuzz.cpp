// Takes damaged nodes through the host's whole life cycle, under the sanitizers. The stand-in for
// the kernels touches the last element that each accepted launch could reach.
// Usage: fuzz SEED ROUNDS. Prints how many nodes were built and how many launched.
#include <cstdio>
#include <cstring>
#include <random>

#include "base/error.h"
#include "dispatch/gemm_runner.h"
#include "dispatch/plan.h"
#include "dispatch/runner.h"
#include "host/layer.h"
#include "host/library.h"
#include "tensorrt/plugin.h"

namespace fmha {
namespace {

int launched = 0;

void touch(const void* base, int bytes, int64_t batch, int64_t heads, int64_t tokens,
           Strides strides, int64_t width) {
  if (batch == 0 || heads == 0 || tokens == 0 || width == 0) return;
  const int64_t last = (batch - 1) * strides.batch + (heads - 1) * strides.head +
                       (tokens - 1) * strides.token + width - 1;
  static_cast<void>(+static_cast<const volatile char*>(base)[(last + 1) * bytes - 1]);
}

}  // namespace

struct AttentionRunner::State {};
AttentionRunner::AttentionRunner() = default;
AttentionRunner::~AttentionRunner() = default;
void AttentionRunner::attach() {}
struct HelperRunner::State {};
HelperRunner::HelperRunner() = default;
HelperRunner::~HelperRunner() = default;
void checkSupported(const Problem&) {}
size_t workspaceBytes(const Problem&) { return 0; }
void HelperRunner::run(const PackMaskParams&, void*) {}
void loadKernels(const Problem&) {}
void loadHelper(Family) {}
void gemm::loadKernel(const Problem&) {}
void copyOnDevice(void* to, const void* from, size_t bytes, void*) { std::memcpy(to, from, bytes); }

void touchAppend(const AppendParams& p, DType given, int chunk) {
  const bool paged = p.paging.perSequence > 0;
  for (const AppendPart& part : {p.k, p.v}) {
    const int values = part.chunks * chunk;
    touch(part.tokens, 1, p.qOffsets ? 1 : p.batch, p.heads, p.tokens, part.from,
          rowBytesOf(given, values));
    const auto touchCache = [&](const void* base, Strides strides, int bytes) {
      touch(base, 1, paged ? p.paging.pages : p.batch, p.heads,
            paged ? p.paging.tokens.value : p.capacity, strides, bytes);
    };
    touchCache(part.cache, part.to, rowBytesOf(p.cacheType, values));
    if (p.cacheType == DType::kE2M1) touchCache(part.blockScales, part.toScales, part.chunks);
    if (part.deviceScale) touch(part.deviceScale, 4, 1, 1, 1, {}, 1);
  }
  touch(p.kvLengths, 4, 1, 1, 1, {}, p.batch);
  touch(p.pageTable, 4, 1, 1, 1, {}, int64_t{p.batch} * p.paging.perSequence);
  if (p.qOffsets) touch(p.qOffsets, 4, 1, 1, 1, {}, p.batch + 1);
  ++launched;
}

void HelperRunner::run(const AppendParams& p, void*) {
  touchAppend(p, p.tokenType, is16Bit(p.cacheType) ? 8 : kAppendChunk);
}

void HelperRunner::run(QkvAppendParams p, void*) {
  const AppendParams& a = p.append;
  const DType given = p.wide ? DType::kF32 : a.tokenType;
  const int batch = a.qOffsets ? 1 : a.batch, size = p.q.chunks * kQkvChunk;
  touch(p.q.tokens, 1, batch, p.qHeads, a.tokens, p.q.from, rowBytesOf(given, size));
  touch(p.q.cache, 1, batch, p.qHeads, a.tokens, p.q.to, rowBytesOf(a.tokenType, size));
  for (const float* weights : {p.qNorm, p.kNorm})
    touch(weights, 4, 1, 1, 1, {}, weights ? size : 0);
  for (const float* table : {p.cos, p.sin})
    touch(table, 4, 1, 1, 1, {}, newTokensOf(a) * p.rotarySize);
  touchAppend(a, given, kQkvChunk);
}

void AttentionRunner::run(const Problem& p, const AttentionBuffers& b, void*) {
  const AttentionShape& s = p.shape;
  const int bytes = sizeOf(p.type), batch = p.offsets ? 1 : s.batch;
  const auto tiles = [](int count) { return (count + kMaskTile - 1) / kMaskTile; };
  touch(b.q, bytes, batch, s.heads, s.qLen, s.q, s.headSize);
  const int outer = p.paged ? s.paging.pages : batch;
  const int tokens = p.paged && s.kvLen > 0 ? s.paging.tokens.value : s.kvLen;
  const auto touchRows = [](const void* base, DType type, int batch, int heads, int tokens,
                            Strides strides, int size) {
    touch(base, sizeOf(type), batch, heads, tokens, strides, rowBytesOf(type, size) / sizeOf(type));
  };
  touchRows(b.k, p.kvType, outer, s.kvHeads, tokens, s.k, s.headSize);
  touchRows(b.v, p.kvType, outer, s.kvHeads, tokens, s.v, s.vHeadSize);
  const ScaleBuffers& scales = b.scales;
  if (p.kvType == DType::kE2M1) {
    touch(scales.kBlocks, 1, outer, s.kvHeads, tokens, s.blocks.k, s.headSize / kFp4Block);
    touch(scales.vBlocks, 1, outer, s.kvHeads, tokens, s.blocks.v, s.vHeadSize / kFp4Block);
  }
  if (s.outType == DType::kE2M1) {
    touch(scales.outBlocks, 1, batch, s.heads, s.qLen, s.blocks.out, s.vHeadSize / kFp4Block);
  }
  if (p.isBlockScaled()) {
    const auto touchBlocks = [&](const void* base, int64_t heads, int count, int shift) {
      touch(base, 4, 1, 1, 1, {}, batch * heads * ceilDiv(count, 1 << shift));
    };
    touchBlocks(scales.qBlocks, s.heads, s.qLen, s.blocks.qShift);
    touchBlocks(scales.kBlocks, s.kvHeads, s.kvLen, s.blocks.kShift);
    touchBlocks(scales.vBlocks, s.kvHeads, s.vHeadSize, s.blocks.vShift);
  }
  for (const float* scale : {scales.q, scales.k, scales.v, scales.out}) {
    if (scale) touch(scale, 4, 1, 1, 1, {}, 1);
  }
  if (p.paged) touch(b.pageTable, 4, 1, 1, 1, {}, int64_t{s.batch} * s.paging.perSequence);
  if (p.treeMask) {
    touch(b.treeMask, 4, batch, 1, 1, {s.treeMaskBatchStride}, s.qLen * ((s.qLen + 31) / 32));
  }
  touchRows(b.out, s.outType, batch, s.heads, s.qLen, s.out, s.vHeadSize);
  if (p.lse) touch(b.lse, 4, 1, 1, 1, {}, int64_t{batch} * s.heads * s.qLen);
  if (p.kvLengths) touch(b.kvLengths, 4, 1, 1, 1, {}, batch);
  if (p.keyMask) touch(b.keyMask, 4, batch, 1, 1, {s.keyMaskBatchStride}, s.kvLen);
  if (p.packedMask) {
    touch(b.maskBits, 4, batch, s.heads, s.qLen, s.maskBits, (s.kvLen + 31) / 32);
    touch(b.maskTiles, 4, batch, s.heads, tiles(s.qLen), s.maskTiles, tiles(s.kvLen));
  }
  if (p.bias && s.kvLen > 0 && s.qLen > 0 && s.biasQueries > 0 && s.biasKeys > 0) {
    touch(b.bias, sizeOf(s.biasType), s.batch, s.heads, s.bias.token ? s.biasQueries : 1, s.bias,
          s.biasKeyStride ? s.biasKeys : 1);
  }
  if (p.alibi) touch(b.alibiSlopes, 4, 1, 1, 1, {}, s.heads);
  if (p.sinks) touch(b.sinks, 4, 1, 1, 1, {}, s.heads);
  if (p.offsets) touch(b.qOffsets, 4, 1, 1, 1, {}, s.batch + 1);
  if (p.offsets && !p.paged) touch(b.kvOffsets, 4, 1, 1, 1, {}, s.batch + 1);
  ++launched;
}

struct gemm::Runner::State {};
gemm::Runner::Runner() = default;
gemm::Runner::~Runner() = default;

void gemm::Runner::run(const Problem& p, const Buffers& b, void*) {
  const Shape& s = p.shape;
  const int steps = ceilDiv(s.depth, kBlock), blocks = ceilDiv(s.channels, kBlock);
  const auto matrix = [&](const void* base, int bytes, MatrixStrides strides, int rows, int width) {
    if (base) touch(base, bytes, s.batch, 1, rows, {strides.batch, 0, strides.row}, width);
  };
  matrix(b.activations, 1, s.activations, s.tokens, s.depth);
  matrix(b.weights, 1, s.weights, s.channels, s.depth);
  matrix(b.activationScales, 4, s.activationScales, s.tokens, steps);
  matrix(b.weightScales, 4, s.weightScales, blocks, steps);
  matrix(b.outScales, 4, s.outScales, s.tokens, blocks);
  for (int n = 0; n < 3; ++n) matrix(b.factors[n], 4, {s.factorStrides[n]}, 1, 1);
  matrix(b.offsets, 4, {}, 1, s.batch + 1);
  touch(b.out, sizeOf(s.outType), s.batch, s.channels, s.tokens,
        {s.out.batch, s.outChannelStride, s.out.row}, 1);
  ++launched;
}

}  // namespace fmha

namespace fuzz {

using nv::DataType;
using FieldType = nv::PluginFieldType;

std::mt19937 generator;

size_t below(size_t limit) { return generator() % limit; }

template <typename T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

// Its data is a heap block of exactly the promised size, so any over-read is reported.
struct Field {
  const char* name;
  FieldType type;
  int32_t length;
  std::vector<char> data;
};

template <typename T>
Field number(const char* name, FieldType type, T value) {
  const char* bytes = reinterpret_cast<const char*>(&value);
  return {name, type, 1, {bytes, bytes + sizeof value}};
}

Field integer(const char* name, int32_t value) { return number(name, FieldType::kINT32, value); }

Field text(const char* name, const std::string& value) {
  const size_t length = value.size() + below(2);
  return {name,
          FieldType::kCHAR,
          static_cast<int32_t>(length),
          {value.c_str(), value.c_str() + length}};
}

struct Input {
  DataType type;
  std::vector<int64_t> shape;
};

struct Node {
  std::vector<Field> fields;
  std::vector<Input> inputs;
};

Node validNode() {
  const auto b = pick<int64_t>({0, 1, 2, 3}), s = pick<int64_t>({0, 1, 5, 65, 65}),
             t = pick<int64_t>({0, 1, 33, s, s});
  const DataType half = DataType::kHALF, index = DataType::kINT32, real = DataType::kFLOAT;
  Node node{{integer("schema", 1), integer("num_heads", 2), integer("num_kv_heads", 2),
             integer("head_size", 8), integer("v_head_size", 8), integer("causal", below(2)),
             integer("window_left", 3), integer("chunk_size", 0), integer("output_lse", below(2)),
             number("scale", FieldType::kFLOAT32, 0.5f), text("alignment", "top_left")},
            {}};
  std::string names;
  const auto add = [&](const char* name, Input input, const char* attribute = nullptr,
                       const char* layout = nullptr) {
    names += (names.empty() ? "" : ",") + std::string(name);
    node.inputs.push_back(input);
    if (attribute != nullptr) node.fields.push_back(text(attribute, layout));
  };
  const size_t form = below(5);
  int64_t keys = s;
  if (form == 0) {
    add("q", {half, {b, s, 2, 8}}, "q_layout", "bshd");
    add("k", {half, {b * 2, t, 8}}, "k_layout", "(bh)sd");
    add("v", {half, {t, b, 16}}, "v_layout", "sb(hd)");
    keys = t;
  } else if (form == 1) {
    add("q", {half, {b, s, 16}}, "q_layout", "bs(hd)");
    add("kv", {half, {b, 2, 2, t, 8}}, "k_layout", "bphsd");
    keys = t;
  } else if (form == 2) {
    add("qkv", {half, {b, s, 48}}, "q_layout", pick({"bs(phd)", "bs(hpd)"}));
  } else if (form == 4) {
    const int64_t width = below(4);
    add("q", {half, {b, s, 2, 8}});
    add("k", {half, {3, 2, 16, 8}}, "k_layout", "bhsd");
    if (below(2)) add("v", {half, {3, 16, 2, 8}});
    add("page_table", {index, {b, width}});
    keys = 16 * width;
  } else {
    add("qkv", {half, {s, 48}}, "q_layout", "s(phd)");
    add("q_offsets", {index, {b + 1}}, "out_layout", "shd");
    if (below(2)) add("kv_offsets", {index, {b + 1}});
  }
  const auto orOne = [](int64_t size) { return below(2) ? size : 1; };
  if (form == 3) {
    const int64_t padded = below(9);
    if (below(3) == 0) add("key_mask", {index, {1, keys}});
    if (below(3) == 0) add("bias", {real, {orOne(b), orOne(2), orOne(padded), orOne(padded)}});
  } else {
    if (below(3) == 0) add("kv_lengths", {index, {b}});
    if (below(3) == 0) add("tree_mask", {index, {orOne(b), s, (s + 31) / 32}});
    if (below(3) == 0) add("key_mask", {index, {orOne(b), keys}});
    if (below(3) == 0)
      add("bias", {pick({real, half}), {orOne(b), orOne(2), orOne(s), orOne(keys)}});
    if (below(3) == 0) {
      const int64_t batch = orOne(b), heads = orOne(2), rows = orOne(s);
      add("mask_bits", {index, {batch, heads, rows, (keys + 31) / 32}});
      add("mask_tiles", {index, {batch, heads, (rows + 63) / 64, (keys + 63) / 64}});
    }
  }
  if (below(4) == 0) add("alibi_slopes", {real, {2}});
  if (below(4) == 0) add("sinks", {real, {2}});
  node.fields.push_back(text("inputs", names));
  return node;
}

Node validQuantised(bool appends) {
  const auto b = pick<int64_t>({0, 1, 3}), s = pick<int64_t>({0, 1, 5}),
             t = pick<int64_t>({0, 1, 33});
  const DataType half = DataType::kBF16, fp8 = DataType::kFP8, int8 = DataType::kINT8,
                 real = DataType::kFLOAT;
  enum { kFp8, kFp8Cache, kFp4Cache, kBlocks, kOnTheFly };
  const size_t form = appends ? pick({kFp8Cache, kFp4Cache}) : below(5);
  const bool fp4 = form == kFp4Cache, hasV = form == kBlocks || below(3);
  Node node{{integer("schema", 2), integer("num_kv_heads", 2), integer("head_size", 128),
             integer("v_head_size", 64), number("k_scale", FieldType::kFLOAT32, 0.5f),
             text("kv_type", fp4 ? "e2m1" : "")},
            {}};
  std::string names;
  const auto add = [&](const char* name, Input input) {
    names += (names.empty() ? "" : ",") + std::string(name);
    node.inputs.push_back(input);
  };
  const DataType v = fp4 ? int8 : form == kOnTheFly ? half : fp8, k = form == kBlocks ? int8 : v;
  add(appends ? "k_cache" : "k", {k, {b, t, 2, fp4 ? 64 : 128}});
  if (hasV) add(appends ? "v_cache" : "v", {v, {b, t, 2, fp4 ? 32 : 64}});
  if (fp4) add("k_block_scales", {fp8, {b, t, 2, 8}});
  if (fp4 && hasV) add("v_block_scales", {fp8, {b, t, 2, 4}});
  if (below(2)) add("k_scale", {real, {}});
  if (below(2) && hasV) add("v_scale", {real, {1}});
  add("kv_lengths", {DataType::kINT32, {b}});
  if (appends) {
    add("k", {half, {b, s, 2, 128}});
    if (hasV) add("v", {half, {b, s, 2, 64}});
  } else {
    add("q", {form == kFp8 || form == kBlocks ? k : half, {b, s, 4, 128}});
    const int32_t block = form >= kBlocks ? 4 : 0;
    node.fields.insert(
        node.fields.end(),
        {integer("num_heads", 4), integer("scale", 1), integer("output_lse", below(2)),
         text("out_type", pick({"float16", "e4m3", "e2m1"})), integer("q_block", block),
         integer("k_block", block), integer("v_block", block)});
  }
  if (form == kBlocks) {
    add("q_block_scales", {real, {b, 4, (s + 3) / 4}});
    add("k_block_scales", {real, {b, 2, (t + 3) / 4}});
    add("v_block_scales", {real, {b, 2, 16}});
  }
  node.fields.push_back(text("inputs", names));
  return node;
}

Node validAppend() {
  const auto b = pick<int64_t>({0, 1, 2, 3}), s = pick<int64_t>({0, 1, 5});
  const DataType half = DataType::kHALF, index = DataType::kINT32;
  const bool paged = below(2), packed = below(2), ragged = below(2);
  const int64_t outer = paged ? 5 : b;
  Node node{{integer("schema", 1), integer("num_kv_heads", 2), integer("head_size", 8),
             integer("v_head_size", 8), text("new_layout", ragged ? "shd" : "bhsd"),
             text("cache_layout", packed ? "bphsd" : "bshd")},
            {}};
  const Input fresh = ragged ? Input{half, {s, 2, 8}} : Input{half, {b, 2, s, 8}};
  node.inputs = {fresh, fresh, {index, {b}}};
  std::string names = packed ? "k,v,kv_lengths,kv_cache" : "k,v,kv_lengths,k_cache,v_cache";
  if (packed) node.inputs.push_back({half, {outer, 2, 2, 16, 8}});
  if (!packed) node.inputs.resize(5, {half, {outer, 16, 2, 8}});
  if (paged) names += ",page_table", node.inputs.push_back({index, {b, 2}});
  if (ragged) names += ",q_offsets", node.inputs.push_back({index, {b + 1}});
  node.fields.push_back(text("inputs", names));
  return node;
}

Node validQkvAppend() {
  const auto b = pick<int64_t>({0, 1, 3}), s = pick<int64_t>({0, 1, 5});
  const DataType half = DataType::kHALF, index = DataType::kINT32, real = DataType::kFLOAT;
  const bool ragged = below(2);
  const int32_t rotary = pick({0, 4, 16});
  const auto rows = [&](int64_t width) {
    return ragged ? std::vector{s, width} : std::vector{b, s, width};
  };
  Node node{{integer("schema", 3), integer("num_heads", 4), integer("num_kv_heads", 2),
             integer("head_size", 16), integer("v_head_size", 16), integer("rotary_size", rotary),
             text("new_layout", ragged ? "s(phd)" : "bs(phd)")},
            {2, {pick({half, DataType::kFP8}), {b, 16, 2, 16}}}};
  std::string names = "k_cache,v_cache";
  const auto add = [&](const char* name, Input input) {
    names += "," + std::string(name);
    node.inputs.push_back(input);
  };
  add("qkv", {pick({half, real}), rows(128)});
  add("kv_lengths", {index, {b}});
  if (ragged) add("q_offsets", {index, {b + 1}});
  if (below(2)) add(pick({"q_norm", "k_norm"}), {real, {16}});
  if (rotary > 0) add("cos", {real, rows(rotary)}), add("sin", {real, rows(rotary)});
  node.fields.push_back(text("inputs", names));
  return node;
}

Node validGemm() {
  const auto b = pick<int64_t>({1, 2, 3}), m = pick<int64_t>({0, 1, 5, 129}),
             n = pick<int64_t>({0, 8, 8, 130}), k = pick<int64_t>({16, 144});
  const char ragged = pick({' ', ' ', 'm', 'n'}), channels = ragged == 'n' ? 'm' : 'n';
  const bool blocksOut = below(2);
  Node node{
      {integer("schema", 1), text("out_type", blocksOut ? "e4m3" : pick({"e4m3", "float16"})),
       integer("output_block_scales", blocksOut), number("a_scale", FieldType::kFLOAT32, 0.5f),
       text("out_layout", ragged == ' ' ? pick({"bmn", "mbn", "nbm"}) : pick({"mn", "nm"}))},
      {}};
  std::string names;
  const auto add = [&](const std::string& name, DataType type, const std::string& axes,
                       const std::string& inBlocks = "") {
    names += (names.empty() ? "" : ",") + name;
    Input& input = node.inputs.emplace_back(Input{type, {}});
    for (const char axis : axes) {
      const int64_t size = axis == 'b' ? b : axis == 'm' ? m : axis == 'n' ? n : k;
      input.shape.push_back(inBlocks.find(axis) == std::string::npos ? size : (size + 127) / 128);
    }
  };
  const std::string layouts[] = {ragged == 'm' ? "mk" : pick({"bmk", "mbk", "mk"}),
                                 ragged == 'n' ? "nk" : pick({"bnk", "nbk"})};
  for (int side = 0; side < 2; ++side) {
    const std::string name = side ? "b" : "a";
    node.fields.push_back(text(side ? "b_layout" : "a_layout", layouts[side]));
    add(name, DataType::kFP8, layouts[side]);
    if (below(2)) add(name + "_scale", DataType::kFLOAT, pick({"", "b"}));
    if (below(2)) add(name + "_block_scales", DataType::kFLOAT, layouts[side], {'k', channels});
  }
  if (ragged != ' ') {
    add(ragged + std::string("_offsets"), DataType::kINT32, "b");
    ++node.inputs.back().shape[0];
  }
  node.fields.push_back(text("inputs", names));
  return node;
}

void damageField(std::vector<Field>& fields) {
  const size_t index = below(fields.size());
  Field& field = fields[index];
  switch (below(9)) {
    case 0:
      fields.erase(fields.begin() + index);
      break;
    case 1:
      fields.push_back(Field(field));
      break;
    case 2:
      field.name = pick<const char*>(
          {nullptr, "", "softcap", "out_layout", "window_right", "q_block", "kv_type", "%s%n"});
      break;
    case 3:
      field = integer(field.name, pick({0, -1, -2, 1, 4, 16, 65535, INT32_MAX, INT32_MIN}));
      break;
    case 4: {
      constexpr size_t kSizes[] = {2, 4, 8, 1, 2, 4, 1, 72, 1, 2, 8, 1};
      const size_t type = below(std::size(kSizes)), length = pick({0, 1, 1, 2, 2000});
      field = {field.name, static_cast<FieldType>(type), static_cast<int32_t>(length),
               std::vector<char>(length * kSizes[type])};
      for (char& byte : field.data) byte = static_cast<char>(generator());
      break;
    }
    case 5:
      field.length = pick({-1, INT32_MIN, std::max(field.length, 1) - 1});
      break;
    case 6:
      field.data = std::vector<char>();
      break;
    case 7: {
      std::string layout;
      for (size_t count = below(7); count > 0; --count) layout += "bshpd(),q"[below(9)];
      field = text(field.name, layout + pick({"", "d", "sd", "d)"}));
      break;
    }
    default:
      if (!field.data.empty())
        field.data[below(field.data.size())] = static_cast<char>(generator());
  }
}

void damageInput(Input& input) {
  if (below(6) == 0) {
    input.type = pick(
        {DataType::kFLOAT, DataType::kINT8, DataType::kBF16, DataType::kFP8, DataType::kINT32});
  } else if (below(6) == 0 || input.shape.empty()) {
    input.shape.resize(below(9), 1);
  } else {
    int64_t& size = input.shape[below(input.shape.size())];
    size = pick<int64_t>({0, 1, size / 2, size / 2 * 2 + 1, fmha::kMaxLength, INT64_MAX});
  }
}

// Returns whether the node was built.
bool attempt(nv::IPluginCreatorV3One& creator, const Node& node) {
  std::vector<nv::PluginField> fields;
  for (const Field& f : node.fields) fields.push_back({f.name, f.data.data(), f.type, f.length});
  const nv::PluginFieldCollection collection{static_cast<int32_t>(fields.size()), fields.data()};
  std::vector<nv::Dims> shapes;
  std::vector<nv::DynamicPluginTensorDesc> inputs;
  for (const Input& input : node.inputs) {
    nv::Dims dims{static_cast<int32_t>(input.shape.size()), {}};
    std::copy(input.shape.begin(), input.shape.end(), dims.d);
    shapes.push_back(dims);
    for (int64_t& size : dims.d) size = below(2) ? size : -1;
    inputs.push_back({{dims, input.type, nv::TensorFormat::kLINEAR, -1},
                      shapes.back(),
                      shapes.back(),
                      shapes.back()});
  }

  const fmha::host::LogCapture log;
  delete creator.createPlugin(nullptr, &collection, nv::TensorRTPhase::kRUNTIME);
  bool built = false;
  try {
    const fmha::host::Layer layer(creator, collection, inputs);
    built = true;
    fmha::host::Context context(layer);
    context.setShapes(shapes.data());
    std::deque<std::vector<char>> memory;
    std::vector<void*> addresses;
    for (const nv::PluginTensorDesc& tensor : layer.tensorsFor(shapes.data())) {
      double bytes = fmha::trt::bytesOf(tensor.type);
      for (int axis = 0; axis < tensor.dims.nbDims; ++axis) bytes *= tensor.dims.d[axis];
      if (bytes > 1 << 20) return true;
      addresses.push_back(memory.emplace_back(static_cast<size_t>(bytes)).data());
    }
    context.enqueue(addresses.data(), addresses.data() + inputs.size(), nullptr, nullptr);
  } catch (const fmha::Error&) {
  }
  return built;
}

}  // namespace fuzz

int main(int, char** arguments) {
  fuzz::generator.seed(std::atoi(arguments[1]));
  fmha::trt::Creator attention(fmha::trt::kAttentionKind), append(fmha::trt::kKvAppendKind);
  fmha::trt::Creator gemm(fmha::trt::kBatchedGemmKind);
  int built = 0;
  for (int round = std::atoi(arguments[2]); round > 0; --round) {
    const bool appends = round % 4 == 0, multiplies = round % 8 == 1;
    fuzz::Node node = multiplies        ? fuzz::validGemm()
                      : round % 3 == 0  ? fuzz::validQuantised(appends)
                      : round % 16 == 0 ? fuzz::validQkvAppend()
                      : appends         ? fuzz::validAppend()
                                        : fuzz::validNode();
    for (int count = fuzz::pick({0, 0, 1, 2}); count > 0; --count) fuzz::damageField(node.fields);
    if (fuzz::below(2)) fuzz::damageInput(node.inputs[fuzz::below(node.inputs.size())]);
    built += fuzz::attempt(appends ? append : multiplies ? gemm : attention, node);
  }
  std::printf("%d %d\n", built, fmha::launched);
}
