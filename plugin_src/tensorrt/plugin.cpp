// The IPluginV3 that every operator shares. It relies on no order of calls, and lets no exception
// reach TensorRT.
#include "tensorrt/plugin.h"

#include <algorithm>

#include "base/error.h"
#include "tensorrt/log.h"

namespace fmha::trt {
namespace {

using Desc = nv::PluginTensorDesc;
using DynamicDesc = nv::DynamicPluginTensorDesc;

// Runs `action`. Returns 0, or logs why it failed and returns 1.
template <typename Action>
int32_t guarded(const char* subject, Action action, Severity severity = Severity::kERROR) noexcept {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    log(severity, subject, error.what());
  } catch (...) {
    log(severity, subject, "unknown failure");
  }
  return 1;
}

const Desc& plain(const Desc& desc) { return desc; }
const Desc& plain(const DynamicDesc& desc) { return desc.desc; }

bool same(const Desc& left, const Desc& right) {
  return left.type == right.type && left.format == right.format &&
         left.dims.nbDims == right.dims.nbDims &&
         std::equal(left.dims.d, left.dims.d + left.dims.nbDims, right.dims.d);
}

bool isEmpty(const Desc& desc) {
  return std::count(desc.dims.d, desc.dims.d + desc.dims.nbDims, 0) > 0;
}

bool isKnown(const Shape& shape) {
  return std::all_of(shape.begin(), shape.end(), [](const Dim& dim) { return dim.known(); });
}

bool hasElements(const Shape& shape) {
  return std::all_of(shape.begin(), shape.end(), [](const Dim& dim) { return dim.value() > 0; });
}

template <typename Action>
bool succeeds(Action action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void checkAddresses(const char* side, const std::vector<Desc>& descs,
                    const void* const* addresses) {
  for (size_t index = 0; index < descs.size(); ++index) {
    if (isEmpty(descs[index])) continue;
    const auto address = reinterpret_cast<uintptr_t>(addresses[index]);
    if (address == 0) fail(side, " ", index, " has a null address: bind every tensor");
    if ((address & (bytesOf(descs[index].type) - 1)) != 0) {
      fail(side, " ", index, " is not aligned to the size of its elements");
    }
  }
}

class Plugin final : public nv::IPluginV3,
                     public nv::IPluginV3OneCore,
                     public nv::IPluginV3OneBuild,
                     public nv::IPluginV3OneRuntime {
 public:
  Plugin(const char* name, std::string subject, std::unique_ptr<Operator> op)
      : name_(name), subject_(std::move(subject)), op_(std::move(op)) {
    op_->serialize(fields_);
    serialized_ = fields_.values();
    description_ = fields_.describe();
  }

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    switch (type) {
      case nv::PluginCapabilityType::kCORE:
        return static_cast<nv::IPluginV3OneCore*>(this);
      case nv::PluginCapabilityType::kBUILD:
        return static_cast<nv::IPluginV3OneBuild*>(this);
      case nv::PluginCapabilityType::kRUNTIME:
        return static_cast<nv::IPluginV3OneRuntime*>(this);
    }
    return nullptr;
  }

  nv::IPluginV3* clone() noexcept override { return copy(/*attach=*/false); }

  const char* getPluginName() const noexcept override { return name_; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kPluginNamespace; }

  int32_t getNbOutputs() const noexcept override { return op_->outputCount(); }
  const char* getTimingCacheID() noexcept override { return description_.c_str(); }
  const char* getMetadataString() noexcept override { return description_.c_str(); }
  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override { return serialized_; }

  int32_t getOutputDataTypes(nv::DataType* out, int32_t outputCount, const nv::DataType* in,
                             int32_t inputCount) const noexcept override {
    return guarded(subject_.c_str(), [&] {
      checkCounts(inputCount, outputCount);
      declared_.assign(in, in + inputCount);
      // Only a warning: a weakly typed network may yet convert. Otherwise the format search fails,
      // and TensorRT itself gives no reason.
      guarded(subject_.c_str(), [&] { op_->checkTypes(declared_); }, Severity::kWARNING);
      const Types types = op_->outputTypes(declared_);
      std::copy(types.begin(), types.end(), out);
    });
  }

  int32_t getOutputShapes(const nv::DimsExprs* in, int32_t inputCount, const nv::DimsExprs*,
                          int32_t shapeInputCount, nv::DimsExprs* out, int32_t outputCount,
                          nv::IExprBuilder& builder) noexcept override {
    return guarded(subject_.c_str(), [&] {
      checkCounts(inputCount, outputCount);
      if (shapeInputCount != 0) fail("it takes no shape inputs, but has ", shapeInputCount);
      std::vector<Shape> inputs;
      for (int32_t index = 0; index < inputCount; ++index) {
        checkSize(inputs.emplace_back(shapeOf(in[index], builder)));
      }
      for (const Shape& shape : op_->outputShapes(inputs)) {
        out->nbDims = static_cast<int32_t>(shape.size());
        std::transform(shape.begin(), shape.end(), out->d,
                       [&](const Dim& dim) { return dim.expression(builder); });
        ++out;
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicDesc* inOut, int32_t inputCount,
                                 int32_t outputCount) noexcept override {
    try {
      checkCounts(inputCount, outputCount);
      const Desc& desc = inOut[position].desc;
      if (desc.format != nv::TensorFormat::kLINEAR) return false;
      Types inputs;
      for (int32_t index = 0; index <= position && index < inputCount; ++index) {
        inputs.push_back(inOut[index].desc.type);
      }
      op_->checkTypes(inputs);
      if (position >= inputCount) {
        return desc.type == op_->outputTypes(inputs).at(position - inputCount);
      }
      return mayConvertTo(inputs);
    } catch (...) {
      return false;
    }
  }

  // The bounds of different tensors need not belong together, so only fixed axes are checked.
  int32_t configurePlugin(const DynamicDesc* in, int32_t inputCount, const DynamicDesc* out,
                          int32_t outputCount) noexcept override {
    return guarded(subject_.c_str(), [&] {
      checkCounts(inputCount, outputCount);
      checkDevice(checkTensors(in, out).types, in);
    });
  }

  size_t getWorkspaceSize(const DynamicDesc* in, int32_t inputCount, const DynamicDesc*,
                          int32_t outputCount) const noexcept override {
    size_t bytes = 0;
    guarded(subject_.c_str(), [&] {
      checkCounts(inputCount, outputCount);
      Inputs largest;
      for (int32_t index = 0; index < inputCount; ++index) {
        largest.types.push_back(in[index].desc.type);
        largest.shapes.push_back(shapeOf(in[index].max));
      }
      bytes = op_->workspaceBytes(largest.types, largest.shapes);
    });
    return bytes;
  }

  nv::IPluginV3* attachToContext(nv::IPluginResourceContext*) noexcept override {
    return copy(/*attach=*/true);
  }

  int32_t onShapeChange(const Desc* in, int32_t inputCount, const Desc* out,
                        int32_t outputCount) noexcept override {
    return guarded(subject_.c_str(), [&] {
      checkCounts(inputCount, outputCount);
      // An axis that depends on data may be unknown until enqueue.
      const auto isOpen = [](const Desc& desc) { return !isKnown(shapeOf(desc.dims)); };
      if (std::any_of(in, in + inputCount, isOpen)) {
        checkTensors(in, out);
      } else {
        prepare(in, out);
      }
    });
  }

  int32_t enqueue(const Desc* in, const Desc* out, const void* const* inputs, void* const* outputs,
                  void* workspace, cudaStream_t stream) noexcept override {
    return guarded(subject_.c_str(), [&] {
      prepare(in, out);
      if (std::all_of(outputs_.begin(), outputs_.end(), isEmpty)) return;
      checkAddresses("input", inputs_, inputs);
      checkAddresses("output", outputs_, outputs);
      op_->enqueue(inputs, outputs, workspace, stream);
    });
  }

 private:
  struct Inputs {
    Types types;
    std::vector<Shape> shapes;
  };

  nv::IPluginV3* copy(bool attach) const noexcept {
    nv::IPluginV3* result = nullptr;
    guarded(subject_.c_str(), [&] {
      auto plugin = std::make_unique<Plugin>(name_, subject_, op_->clone());
      plugin->declared_ = declared_;
      if (attach) plugin->op_->attach();
      result = plugin.release();
    });
    return result;
  }

  void checkCounts(int32_t inputCount, int32_t outputCount) const {
    if (inputCount != op_->inputCount() || outputCount != op_->outputCount()) {
      fail("the node has ", inputCount, " inputs and ", outputCount,
           " outputs, but its attributes call for ", op_->inputCount(), " and ",
           op_->outputCount());
    }
  }

  // Whether a weakly typed builder may give the leading inputs these types. The node holds the
  // scales of 8-bit inputs, so the builder may neither quantise an input nor undo that. But it
  // declares the output of a Q node as FP32. Such an input may have 8 bits if the node's attributes
  // rule out 16, which shows once all inputs are there.
  bool mayConvertTo(const Types& offered) const {
    if (declared_.empty()) return true;
    std::vector<size_t> quantised;
    for (size_t index = 0; index < offered.size(); ++index) {
      const nv::DataType type = offered[index], declared = declared_[index];
      if (type == declared || (bytesOf(type) > 1 && bytesOf(declared) > 1)) continue;
      if (declared != nv::DataType::kFLOAT) return false;
      quantised.push_back(index);
    }
    if (quantised.empty() || offered.size() < declared_.size()) return true;
    const auto takes = [&](nv::DataType half) {
      Types wide = offered;
      for (const size_t index : quantised) wide[index] = half;
      return succeeds([&] { op_->checkTypes(wide); });
    };
    return !takes(nv::DataType::kHALF) && !takes(nv::DataType::kBF16);
  }

  // TensorRT need not time a lone tactic, so a missing kernel would show only at inference. The
  // optimal shapes are tried if they fit each other, and if the profile bounds every axis.
  void checkDevice(const Types& types, const DynamicDesc* in) const {
    const std::unique_ptr<Operator> trial = op_->clone();
    bool hasWork = false;
    succeeds([&] {
      std::vector<Shape> usual;
      for (size_t index = 0; index < types.size(); ++index) {
        checkSize(shapeOf(in[index].max));
        checkSize(usual.emplace_back(shapeOf(in[index].opt)));
        if (!isKnown(usual.back())) return;
      }
      const std::vector<Shape> outputs = trial->outputShapes(usual);
      std::for_each(outputs.begin(), outputs.end(), checkSize);
      trial->prepare(types, usual);
      hasWork = std::any_of(outputs.begin(), outputs.end(), hasElements);
    });
    if (hasWork) trial->checkDevice();
  }

  template <typename AnyDesc>
  Inputs checkTensors(const AnyDesc* in, const AnyDesc* out) const {
    const auto linear = [](const AnyDesc& desc) -> const Desc& {
      if (plain(desc).format != nv::TensorFormat::kLINEAR) fail("a tensor's format is not linear");
      return plain(desc);
    };
    Inputs inputs;
    for (int index = 0; index < op_->inputCount(); ++index) {
      const Desc& desc = linear(in[index]);
      inputs.types.push_back(desc.type);
      checkSize(inputs.shapes.emplace_back(shapeOf(desc.dims)));
    }
    op_->checkTypes(inputs.types);
    const std::vector<Shape> shapes = op_->outputShapes(inputs.shapes);
    const Types types = op_->outputTypes(inputs.types);
    for (size_t index = 0; index < shapes.size(); ++index) {
      const Desc& desc = linear(out[index]);
      checkSize(shapes[index]);
      if (desc.type != types[index] || !mayEqual(shapeOf(desc.dims), shapes[index])) {
        fail("output ", index, " is ", nameOf(desc.type), " ", shapeOf(desc.dims),
             ", but the inputs call for ", nameOf(types[index]), " ", shapes[index]);
      }
    }
    return inputs;
  }

  // Only compares while the tensors stay as they were.
  void prepare(const Desc* in, const Desc* out) {
    if (prepared_ && std::equal(inputs_.begin(), inputs_.end(), in, same) &&
        std::equal(outputs_.begin(), outputs_.end(), out, same)) {
      return;
    }
    prepared_ = false;
    const Inputs inputs = checkTensors(in, out);
    for (const Shape& shape : inputs.shapes) {
      if (!isKnown(shape)) {
        fail("an input has the shape ", shape, " at run time: set every input's shape");
      }
    }
    op_->prepare(inputs.types, inputs.shapes);
    inputs_.assign(in, in + op_->inputCount());
    outputs_.assign(out, out + op_->outputCount());
    prepared_ = true;
  }

  const char* name_;
  std::string subject_;  // of log messages
  std::unique_ptr<Operator> op_;
  FieldList fields_;
  const nv::PluginFieldCollection* serialized_;
  std::string description_;
  mutable Types declared_;  // the inputs' types in the network, once TensorRT has told them
  bool prepared_ = false;
  std::vector<Desc> inputs_, outputs_;
};

}  // namespace

Creator::Creator(const OperatorKind& kind) : kind_(kind) {
  kind.declare(fields_);
  fieldNames_ = fields_.declarations();
}

nv::IPluginV3* Creator::createPlugin(const char* layerName, const nv::PluginFieldCollection* fields,
                                     nv::TensorRTPhase phase) noexcept {
  std::string subject;
  nv::IPluginV3* plugin = nullptr;
  guarded(kind_.name, [&] {
    const bool named = layerName != nullptr && *layerName != '\0';
    subject = named ? concat(kind_.name, " '", layerName, "'") : kind_.name;
  });
  guarded(subject.c_str(), [&] {
    FieldReader reader(fields, phase);
    std::unique_ptr<Operator> op = kind_.create(reader);
    reader.finish();
    auto made = std::make_unique<Plugin>(kind_.name, subject, std::move(op));
    log(Severity::kVERBOSE, subject.c_str(),
        concat("created with ", made->getMetadataString()).c_str());
    plugin = made.release();
  });
  return plugin;
}

}  // namespace fmha::trt
