// FmhaKvAppend.
#include <algorithm>

#include "dispatch/error.h"
#include "dispatch/runner.h"
#include "tensorrt/input_list.h"
#include "tensorrt/operator.h"
#include "tensorrt/sequences.h"

namespace fmha::trt {
namespace {
namespace append {

using nv::DataType;

constexpr int kChunkElements = 8;

struct Attributes {
  std::string inputs = "k_cache,v_cache,k,v,kv_lengths";
  int32_t numKvHeads = 0, headSize = 0, vHeadSize = 0;
  std::string newLayout = "bshd", cacheLayout = "bshd";

  template <typename Self, typename Visitor>
  static void visit(Self& self, Visitor& visitor) {
    visitor("inputs", self.inputs);
    visitor("num_kv_heads", self.numKvHeads, kRequired);
    visitor("head_size", self.headSize, kRequired);
    visitor("v_head_size", self.vHeadSize, kRequired);
    visitor("new_layout", self.newLayout);
    visitor("cache_layout", self.cacheLayout);
  }
};

enum Input { kKCache, kVCache, kKvCache, kK, kV, kKvLengths, kPageTable, kQOffsets };

class KvAppend final : public Operator {
 public:
  explicit KvAppend(const Attributes& attributes)
      : attributes_(attributes),
        inputs_(attributes.inputs, {"k_cache", "v_cache", "kv_cache", "k", "v", "kv_lengths",
                                    "page_table", "q_offsets"}) {
    const bool separate = has(kKCache) && !has(kKvCache) && has(kVCache) == has(kV);
    const bool packed = has(kKvCache) && !has(kKCache) && !has(kVCache) && has(kV);
    if (!has(kK) || !has(kKvLengths) || !(separate || packed)) {
      inputs_.refuse("it must hold kv_lengths and one of 'k_cache,v_cache,k,v', 'kv_cache,k,v' ",
                     "and 'k_cache,k'");
    }
    readParts();
  }

  std::unique_ptr<Operator> clone() const override {
    return std::make_unique<KvAppend>(attributes_);
  }
  void serialize(FieldList& fields) const override { Attributes::visit(attributes_, fields); }

  int inputCount() const override { return inputs_.size(); }
  int outputCount() const override { return has(kVCache) ? 2 : 1; }

  void checkTypes(const Types& types) const override {
    const DataType* first = nullptr;
    for (size_t index = 0; index < types.size(); ++index) {
      const int role = inputs_.roleAt(index);
      const auto require = [&](bool valid, const char* accepted) {
        if (valid) return;
        fail("input '", inputs_.nameOf(role), "' is ", nameOf(types[index]), ": cast it to ",
             accepted);
      };
      if (role >= kKvLengths) {
        require(types[index] == DataType::kINT32, "INT32");
        continue;
      }
      require(types[index] == DataType::kHALF || types[index] == DataType::kBF16, "FP16 or BF16");
      if (first == nullptr) first = &types[index];
      require(types[index] == *first, nameOf(*first));
    }
  }

  Types outputTypes(const Types& types) const override {
    return Types(outputCount(), types[inputs_[kK]]);
  }

  std::vector<Shape> outputShapes(const std::vector<Shape>& shapes) const override {
    sizesOf(shapes);
    std::vector<Shape> outputs;
    for (int n = 0; n < outputCount(); ++n) outputs.push_back(shapes[inputs_[parts_[n].cache]]);
    return outputs;
  }

  void prepare(const Types&, const std::vector<Shape>& shapes) override {
    const Sizes sizes = sizesOf(shapes);
    params_ = {};
    params_.batch = static_cast<int32_t>(sizes.sequences.value());
    params_.tokens = static_cast<int32_t>(sizes.fresh.tokens.value());
    params_.heads = attributes_.numKvHeads;
    params_.capacity = static_cast<int32_t>(sizes.capacity.value());
    if (has(kPageTable)) {
      params_.paging = pagingOf(sizes.cache, shapes[inputs_[kPageTable]], params_.batch);
    }
    const auto inChunks = [](const Strides& s) {
      return Strides{s.batch / kChunkElements, s.head / kChunkElements, s.token / kChunkElements};
    };
    for (size_t n = 0; n < parts_.size(); ++n) {
      Route& route = parts_[n];
      const Placement to = route.cacheLayout.place(has(kKvCache) ? n : 0, sizes.cache);
      route.byteOffset = to.offset * 2;
      route.cacheBytes = 2;
      for (const Dim& dim : shapes[inputs_[route.cache]]) route.cacheBytes *= dim.value();
      AppendPart& part = n == 0 ? params_.k : params_.v;
      part = {nullptr, nullptr, inChunks(route.newLayout.place(0, sizes.fresh).strides),
              inChunks(to.strides),
              (n == 0 ? attributes_.headSize : attributes_.vHeadSize) / kChunkElements};
    }
  }

  void enqueue(const void* const* inputs, void* const* outputs, void*,
               cudaStream_t stream) override {
    const auto input = [&](int role) { return has(role) ? inputs[inputs_[role]] : nullptr; };
    for (size_t n = 0; n < parts_.size(); ++n) {
      const Route& route = parts_[n];
      AppendPart& part = n == 0 ? params_.k : params_.v;
      part.tokens = input(route.fresh);
      part.cache = static_cast<char*>(outputs[has(kVCache) ? n : 0]) + route.byteOffset;
      checkAligned(inputs_.nameOf(route.fresh), part.tokens);
      checkAligned("output", part.cache);
    }
    for (int n = 0; n < outputCount(); ++n) {
      const void* cache = input(parts_[n].cache);
      if (outputs[n] != cache) copyOnDevice(outputs[n], cache, parts_[n].cacheBytes, stream);
    }
    params_.kvLengths = static_cast<const int32_t*>(input(kKvLengths));
    params_.pageTable = static_cast<const int32_t*>(input(kPageTable));
    params_.qOffsets = static_cast<const int32_t*>(input(kQOffsets));
    runKvAppend(params_, stream);
  }

 private:
  // The way of K or of V.
  struct Route {
    Input fresh, cache;
    Layout newLayout, cacheLayout;
    int64_t byteOffset = 0, cacheBytes = 0;
  };

  struct Sizes {
    Extent fresh, cache;
    Dim sequences, capacity;
  };

  bool has(int role) const { return inputs_.has(role); }

  void readParts() {
    const Attributes& a = attributes_;
    const auto require = [](const char* name, int32_t value, int32_t step) {
      constexpr int32_t kMost = 65535;
      if (value >= step && value <= kMost && value % step == 0) return;
      fail("attribute '", name, "' is ", value, ": give a multiple of ", step, " up to ", kMost);
    };
    require("num_kv_heads", a.numKvHeads, 1);
    require("head_size", a.headSize, kChunkElements);
    if (has(kV)) require("v_head_size", a.vHeadSize, kChunkElements);
    const Part k{a.numKvHeads, a.headSize}, v{a.numKvHeads, a.vHeadSize};
    const auto add = [&](Input fresh, Input cache, const Part& part) {
      parts_.push_back({fresh, has(kKvCache) ? kKvCache : cache,
                        Layout("new_layout", a.newLayout, {part}),
                        Layout("cache_layout", a.cacheLayout,
                               has(kKvCache) ? std::vector{k, v} : std::vector{part})});
    };
    add(kK, kKCache, k);
    if (has(kV)) add(kV, kVCache, v);
    if (has(kQOffsets) && parts_[0].newLayout.has('b')) {
      fail("new_layout '", a.newLayout,
           "' has a b axis, but offsets are given: use a layout such as 'shd'");
    }
    if (has(kPageTable) && !parts_[0].cacheLayout.has('b')) {
      fail("cache_layout '", a.cacheLayout,
           "' lacks the b axis that counts pages: use 'bshd' or 'bhsd'");
    }
  }

  Sizes sizesOf(const std::vector<Shape>& shapes) const {
    const auto extentOf = [&](Layout Route::* layout, Input Route::* role) {
      const auto of = [&](const Route& route) {
        return (route.*layout).extentOf(inputs_.nameOf(route.*role), shapes[inputs_[route.*role]]);
      };
      const Extent k = of(parts_.front()), v = of(parts_.back());
      if (!k.batch.mayEqual(v.batch) || !k.tokens.mayEqual(v.tokens)) {
        fail("input '", inputs_.nameOf(parts_.front().*role), "' has ", k.batch, " x ", k.tokens,
             " tokens and '", inputs_.nameOf(parts_.back().*role), "' has ", v.batch, " x ",
             v.tokens, ": they must be equal");
      }
      return k;
    };
    const Extent fresh = extentOf(&Route::newLayout, &Route::fresh);
    const Extent cache = extentOf(&Route::cacheLayout, &Route::cache);
    const Dim sequences = has(kQOffsets) ? sequencesOf(shapes[inputs_[kQOffsets]]) : fresh.batch;
    if (const Shape& lengths = shapes[inputs_[kKvLengths]]; !mayEqual(lengths, {sequences})) {
      fail("input 'kv_lengths' has the shape ", lengths, ": it must be [", sequences, "]");
    }
    if (has(kPageTable)) {
      return {fresh, cache, sequences,
              pagedCapacity(cache, shapes[inputs_[kPageTable]], sequences)};
    }
    if (!cache.batch.mayEqual(sequences)) {
      fail("the cache holds ", cache.batch, " sequences and the new tokens ", sequences,
           ": make them equal, or give a page_table");
    }
    return {fresh, cache, sequences, cache.tokens};
  }

  Attributes attributes_;
  InputList inputs_;
  std::vector<Route> parts_;
  AppendParams params_;
};

void declare(FieldList& fields) {
  const Attributes defaults;
  Attributes::visit(defaults, fields);
}

std::unique_ptr<Operator> create(FieldReader& fields) {
  Attributes attributes;
  Attributes::visit(attributes, fields);
  return std::make_unique<KvAppend>(attributes);
}

}  // namespace append
}  // namespace

const OperatorKind kKvAppendKind{"FmhaKvAppend", append::declare, append::create};

}  // namespace fmha::trt
