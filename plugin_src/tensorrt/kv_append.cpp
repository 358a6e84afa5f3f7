// FmhaKvAppend.
#include <algorithm>
#include <optional>

#include "base/error.h"
#include "dispatch/runner.h"
#include "operator_tables.h"
#include "tensorrt/qkv_append.h"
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
    const bool hasK = has(kK) || has(kQkv), hasV = has(kV) || has(kQkv);
    const bool separate = has(kKCache) && !has(kKvCache) && has(kVCache) == hasV;
    const bool packed = has(kKvCache) && !has(kKCache) && !has(kVCache) && hasV;
    if (!hasK || !has(kKvLengths) || !(separate || packed)) {
      inputs_.refuse("it must hold kv_lengths and one of 'k_cache,v_cache,k,v', 'kv_cache,k,v' ",
                     "and 'k_cache,k'");
    }
    qkv::checkAttributes(attributes_, inputs_);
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
  int outputCount() const override { return static_cast<int>(written_.size()) + has(kQkv); }

  void checkTypes(const Types& types) const override {
    std::vector<Types> forms;
    for (const Form& form : kForms) {
      if (has(kQkv) && !is16Bit(kernelType(form.types[0]))) continue;
      if ((form.scaling == Scaling::kFp4Cache) != fp4_) continue;
      forms.push_back(inputs_.typesIn(form));
      if (!has(kQkv) || form.types[0] != DataType::kHALF) continue;
      forms.push_back(inputs_.typesIn(form));
      forms.back()[inputs_[kQkv]] = DataType::kFLOAT;
    }
    checkTypeForms(inputs_, forms, types, fp4_ ? " for an FP4 cache" : "");
    if (static_cast<int>(types.size()) < inputCount()) return;
    const DataType fresh = tokenTypeOf(types), cache = types[inputs_[parts_[0].cache]];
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
    if (has(kQkv)) outputs.push_back(tokenTypeOf(types));
    return outputs;
  }

  std::vector<Shape> outputShapes(const std::vector<Shape>& shapes) const override {
    const Sizes sizes = sizesOf(shapes);
    std::vector<Shape> outputs;
    for (const Written& tensor : written_) outputs.push_back(shapes[inputs_[tensor.role]]);
    if (has(kQkv)) outputs.push_back(qkv::queriesShape(attributes_, inputs_, shapes, sizes.fresh));
    return outputs;
  }

  void attach() override { runner_.emplace(); }

  void prepare(const Types& types, const std::vector<Shape>& shapes) override {
    const Sizes sizes = sizesOf(shapes);
    params_ = {};
    params_.tokenType = kernelType(tokenTypeOf(types));
    const DType given = kernelType(types[inputs_[parts_[0].fresh]]);
    params_.cacheType = fp4_ ? DType::kE2M1 : kernelType(types[inputs_[parts_[0].cache]]);
    params_.batch = static_cast<int32_t>(sizes.sequences.value());
    params_.tokens = static_cast<int32_t>(sizes.fresh.tokens.value());
    params_.heads = attributes_.numKvHeads;
    params_.capacity = static_cast<int32_t>(sizes.capacity.value());
    if (has(kPageTable)) {
      params_.paging = pagingOf(sizes.cache, shapes[inputs_[kPageTable]], params_.batch);
    }
    const bool copies = params_.tokenType == params_.cacheType;
    for (size_t n = 0; n < parts_.size(); ++n) {
      Route& route = parts_[n];
      const Placement to = route.cacheLayout.place(has(kKvCache) ? n : 0, sizes.cache);
      route.byteOffset = to.offset * sizeOf(params_.cacheType);
      AppendPart& part = n == 0 ? params_.k : params_.v;
      const Placement from = route.newLayout.place(has(kQkv) ? n + 1 : 0, sizes.fresh);
      route.freshByteOffset = from.offset * sizeOf(given);
      part.from = inBytes(from.strides, given);
      part.to = inBytes(to.strides, params_.cacheType);
      if (fp4_) part.toScales = route.scalesLayout.place(0, sizes.cache).strides;
      part.scale = route.factor;
      part.chunks =
          copies ? rowBytesOf(params_.cacheType, route.size) / 16 : route.size / kAppendChunk;
      if (has(kQkv)) part.chunks = route.size / kQkvChunk;
    }
    if (has(kQkv)) qkvParams_ = qkv::paramsOf(attributes_, parts_[0].newLayout, sizes.fresh, given);
    for (Written& tensor : written_) {
      tensor.bytes = bytesOf(types[inputs_[tensor.role]]);
      for (const Dim& dim : shapes[inputs_[tensor.role]]) tensor.bytes *= dim.value();
    }
  }

  void checkDevice() const override {
    loadHelper(has(kQkv) ? Family::kQkvAppend : Family::kKvAppend);
  }

  void enqueue(const void* const* inputs, void* const* outputs, void*,
               cudaStream_t stream) override {
    const auto input = [&](int role) { return has(role) ? inputs[inputs_[role]] : nullptr; };
    for (size_t n = 0; n < parts_.size(); ++n) {
      const Route& route = parts_[n];
      AppendPart& part = n == 0 ? params_.k : params_.v;
      part.tokens = static_cast<const uint8_t*>(input(route.fresh)) + route.freshByteOffset;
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
    if (!has(kQkv)) return runner_->run(params_, stream);
    qkvParams_.append = params_;
    qkv::bind(qkvParams_, inputs_, inputs, outputs[written_.size()]);
    runner_->run(qkvParams_, stream);
  }

 private:
  // The way of K or of V.
  struct Route {
    Role fresh, cache, scale, blockScales;
    const char* sizeName;
    int32_t size;
    float factor;  // the attribute of `scale`
    Layout newLayout{}, cacheLayout{}, scalesLayout{};
    int64_t freshByteOffset = 0, byteOffset = 0;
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

  // The one to which the new tokens are rounded, before any quantisation.
  DataType tokenTypeOf(const Types& types) const {
    const DataType given = types[inputs_[parts_[0].fresh]];
    return given == DataType::kFLOAT ? DataType::kHALF : given;
  }

  static void checkCount(const char* name, int32_t value, int32_t step) {
    constexpr int32_t kMost = 65535;
    if (value >= step && value <= kMost && value % step == 0) return;
    fail("attribute '", name, "' is ", value, ": give a multiple of ", step, " up to ", kMost);
  }

  void checkScales() const {
    checkScaleAttribute("k_scale", attributes_.kScale);
    checkScaleAttribute("v_scale", attributes_.vScale);
    if (!has(kV) && !has(kQkv) && (has(kVScale) || attributes_.vScale != 1)) {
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
    parts_.push_back({has(kQkv) ? kQkv : kK, packed ? kKvCache : kKCache, kKScale, kKBlockScales,
                      "head_size", a.headSize, a.kScale});
    if (has(kV) || has(kQkv)) {
      parts_.push_back({has(kQkv) ? kQkv : kV, packed ? kKvCache : kVCache, kVScale, kVBlockScales,
                        "v_head_size", a.vHeadSize, a.vScale});
    }
    if (has(kQkv)) checkCount("num_heads", a.numHeads, 1);
    for (const Route& route : parts_) checkCount(route.sizeName, route.size, fp4_ ? 64 : 8);
    const std::vector<Part> both{{a.numKvHeads, a.headSize}, {a.numKvHeads, a.vHeadSize}};
    const std::vector<Part> all{{a.numHeads, a.headSize}, both[0], both[1]};
    for (Route& route : parts_) {
      const Part part{a.numKvHeads, route.size};
      route.newLayout = Layout("new_layout", a.newLayout, has(kQkv) ? all : std::vector{part});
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
  QkvAppendParams qkvParams_;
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
