// FmhaKvAppend.
#include <algorithm>
#include <optional>

#include "base/error.h"
#include "dispatch/runner.h"
#include "operator_tables.h"
#include "tensorrt/quantised.h"
#include "tensorrt/sequences.h"
#include "tensorrt/type_forms.h"

namespace fmha::trt {
namespace {
namespace append {

using nv::DataType;

using Attributes = KvAppendAttributes;

class KvAppend final : public Operator, KvAppendTable {
 public:
  explicit KvAppend(const Attributes& attributes)
      : attributes_(attributes),
        inputs_(attributes.inputs, kInputs),
        fp4_(isFp4Cache(attributes.kvType)) {
    const bool separate = has(kKCache) && !has(kKvCache) && has(kVCache) == has(kV);
    const bool packed = has(kKvCache) && !has(kKCache) && !has(kVCache) && has(kV);
    if (!has(kK) || !has(kKvLengths) || !(separate || packed)) {
      inputs_.refuse("it must hold kv_lengths and one of 'k_cache,v_cache,k,v', 'kv_cache,k,v' ",
                     "and 'k_cache,k'");
    }
    checkScales();
    readParts();
    for (size_t role = 0; role < std::size(kInputs); ++role) {
      if (kInputs[role].written && has(role)) written_.push_back({static_cast<Role>(role)});
    }
  }

  std::unique_ptr<Operator> clone() const override {
    return std::make_unique<KvAppend>(attributes_);
  }
  void serialize(FieldList& fields) const override { Attributes::visit(attributes_, fields); }

  int inputCount() const override { return inputs_.size(); }
  int outputCount() const override { return static_cast<int>(written_.size()); }

  void checkTypes(const Types& types) const override {
    std::vector<Types> forms;
    for (const Form& form : kForms) {
      if ((form.scaling == Scaling::kFp4Cache) == fp4_) forms.push_back(inputs_.typesIn(form));
    }
    checkTypeForms(inputs_, forms, types, fp4_ ? " for an FP4 cache" : "");
    if (static_cast<int>(types.size()) < inputCount()) return;
    const DataType fresh = types[inputs_[kK]], cache = types[inputs_[parts_[0].cache]];
    for (const Route& route : parts_) {
      if (cache == DataType::kFP8) checkCount(route.sizeName, route.size, kAppendChunk);
      if (fresh != cache || (route.factor == 1 && !has(route.scale))) continue;
      fail(inputs_.nameOf(route.scale), " is for tokens that are quantised, but these are ",
           nameOf(fresh), " like the cache: leave it out");
    }
  }

  Types outputTypes(const Types& types) const override {
    Types outputs;
    for (const Written& tensor : written_) outputs.push_back(types[inputs_[tensor.role]]);
    return outputs;
  }

  std::vector<Shape> outputShapes(const std::vector<Shape>& shapes) const override {
    sizesOf(shapes);
    std::vector<Shape> outputs;
    for (const Written& tensor : written_) outputs.push_back(shapes[inputs_[tensor.role]]);
    return outputs;
  }

  void attach() override { runner_.emplace(); }

  void prepare(const Types& types, const std::vector<Shape>& shapes) override {
    const Sizes sizes = sizesOf(shapes);
    params_ = {};
    params_.tokenType = kernelType(types[inputs_[kK]]);
    params_.cacheType = fp4_ ? DType::kE2M1 : kernelType(types[inputs_[parts_[0].cache]]);
    params_.batch = static_cast<int32_t>(sizes.sequences.value());
    params_.tokens = static_cast<int32_t>(sizes.fresh.tokens.value());
    params_.heads = attributes_.numKvHeads;
    params_.capacity = static_cast<int32_t>(sizes.capacity.value());
    if (has(kPageTable)) {
      params_.paging = pagingOf(sizes.cache, shapes[inputs_[kPageTable]], params_.batch);
    }
    const auto inBytes = [](const Strides& s, DType type) {
      return Strides{s.batch * sizeOf(type), s.head * sizeOf(type), s.token * sizeOf(type)};
    };
    const bool copies = params_.tokenType == params_.cacheType;
    for (size_t n = 0; n < parts_.size(); ++n) {
      Route& route = parts_[n];
      const Placement to = route.cacheLayout.place(has(kKvCache) ? n : 0, sizes.cache);
      route.byteOffset = to.offset * sizeOf(params_.cacheType);
      AppendPart& part = n == 0 ? params_.k : params_.v;
      part.from = inBytes(route.newLayout.place(0, sizes.fresh).strides, params_.tokenType);
      part.to = inBytes(to.strides, params_.cacheType);
      if (fp4_) part.toScales = route.scalesLayout.place(0, sizes.cache).strides;
      part.scale = route.factor;
      part.chunks =
          copies ? rowBytesOf(params_.cacheType, route.size) / 16 : route.size / kAppendChunk;
    }
    for (Written& tensor : written_) {
      tensor.bytes = bytesOf(types[inputs_[tensor.role]]);
      for (const Dim& dim : shapes[inputs_[tensor.role]]) tensor.bytes *= dim.value();
    }
  }

  void checkDevice() const override { loadHelper(Family::kKvAppend); }

  void enqueue(const void* const* inputs, void* const* outputs, void*,
               cudaStream_t stream) override {
    const auto input = [&](int role) { return has(role) ? inputs[inputs_[role]] : nullptr; };
    for (size_t n = 0; n < parts_.size(); ++n) {
      const Route& route = parts_[n];
      AppendPart& part = n == 0 ? params_.k : params_.v;
      part.tokens = static_cast<const uint8_t*>(input(route.fresh));
      part.cache = static_cast<uint8_t*>(outputs[has(kVCache) ? n : 0]) + route.byteOffset;
      if (fp4_) part.blockScales = static_cast<uint8_t*>(outputs[parts_.size() + n]);
      part.deviceScale = static_cast<const float*>(input(route.scale));
      checkAligned(inputs_.nameOf(route.fresh), part.tokens);
      checkAligned("output", part.cache);
    }
    for (size_t n = 0; n < written_.size(); ++n) {
      const void* before = input(written_[n].role);
      if (outputs[n] != before) copyOnDevice(outputs[n], before, written_[n].bytes, stream);
    }
    params_.kvLengths = static_cast<const int32_t*>(input(kKvLengths));
    params_.pageTable = static_cast<const int32_t*>(input(kPageTable));
    params_.qOffsets = static_cast<const int32_t*>(input(kQOffsets));
    if (!runner_) attach();
    runner_->run(params_, stream);
  }

 private:
  // The way of K or of V.
  struct Route {
    Role fresh, cache, scale, blockScales;
    const char* sizeName;
    int32_t size;
    float factor;  // the attribute of `scale`
    Layout newLayout{}, cacheLayout{}, scalesLayout{};
    int64_t byteOffset = 0;
  };

  // An input that comes out again.
  struct Written {
    Role role;
    int64_t bytes = 0;
  };

  struct Sizes {
    Extent fresh, cache;
    Dim sequences, capacity;
  };

  bool has(int role) const { return inputs_.has(role); }

  static void checkCount(const char* name, int32_t value, int32_t step) {
    constexpr int32_t kMost = 65535;
    if (value >= step && value <= kMost && value % step == 0) return;
    fail("attribute '", name, "' is ", value, ": give a multiple of ", step, " up to ", kMost);
  }

  void checkScales() const {
    checkScaleAttribute("k_scale", attributes_.kScale);
    checkScaleAttribute("v_scale", attributes_.vScale);
    if (!has(kV) && (has(kVScale) || attributes_.vScale != 1)) {
      fail("v_scale is given, but v is not: leave it out");
    }
    if (fp4_ && has(kKvCache)) inputs_.refuse("an FP4 cache cannot be packed: give K's and V's");
    if (has(kKBlockScales) != fp4_ || has(kVBlockScales) != (fp4_ && has(kV))) {
      inputs_.refuse("give block scales for each cache with kv_type e2m1, and none without");
    }
  }

  void readParts() {
    const Attributes& a = attributes_;
    checkCount("num_kv_heads", a.numKvHeads, 1);
    const bool packed = has(kKvCache);
    parts_.push_back({kK, packed ? kKvCache : kKCache, kKScale, kKBlockScales, "head_size",
                      a.headSize, a.kScale});
    if (has(kV)) {
      parts_.push_back({kV, packed ? kKvCache : kVCache, kVScale, kVBlockScales, "v_head_size",
                        a.vHeadSize, a.vScale});
    }
    for (const Route& route : parts_) checkCount(route.sizeName, route.size, fp4_ ? 64 : 8);
    const std::vector<Part> both{{a.numKvHeads, a.headSize}, {a.numKvHeads, a.vHeadSize}};
    for (Route& route : parts_) {
      const Part part{a.numKvHeads, route.size};
      route.newLayout = Layout("new_layout", a.newLayout, {part});
      route.cacheLayout = Layout("cache_layout", a.cacheLayout,
                                 packed ? both : std::vector{fp4_ ? fp4Bytes(part) : part});
      if (fp4_) route.scalesLayout = Layout("cache_layout", a.cacheLayout, {fp4Scales(part)});
    }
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
    const auto extentOf = [&](Layout Route::* layout, Role Route::* role) {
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
    for (const Route& route : parts_) {
      if (has(route.scale))
        checkScaleInput(inputs_.nameOf(route.scale), shapes[inputs_[route.scale]]);
      if (!fp4_) continue;
      checkFp4Scales(inputs_.nameOf(route.blockScales), shapes[inputs_[route.blockScales]],
                     route.scalesLayout, cache);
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
  bool fp4_;
  std::vector<Route> parts_;
  std::vector<Written> written_;  // in the order of the outputs
  AppendParams params_;
  std::optional<HelperRunner> runner_;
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

const OperatorKind kKvAppendKind{KvAppendTable::kOpType, append::declare, append::create};

}  // namespace fmha::trt
