#include "host/layer.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"

namespace fmha::host {
namespace {

using Capability = nv::PluginCapabilityType;
using DynamicDesc = nv::DynamicPluginTensorDesc;

struct Resources final : nv::IPluginResourceContext {
  nv::IGpuAllocator* getGpuAllocator() const noexcept override { return nullptr; }
  nv::IErrorRecorder* getErrorRecorder() const noexcept override { return nullptr; }
};

void check(int32_t status, const char* method) {
  if (status != 0) fail("the plugin's ", method, " failed");
}

PluginPointer adopt(nv::IPluginV3* plugin, const char* method) {
  check(plugin == nullptr, method);
  return PluginPointer(plugin);
}

template <typename Interface>
Interface& capability(nv::IPluginV3& plugin, Capability type, std::string_view kind) {
  nv::IPluginCapability* found = plugin.getCapabilityInterface(type);
  if (found == nullptr || found->getInterfaceInfo().kind != kind) fail("the plugin lacks ", kind);
  return static_cast<Interface&>(*found);
}

nv::IPluginV3OneBuild& buildOf(nv::IPluginV3& plugin) {
  return capability<nv::IPluginV3OneBuild>(plugin, Capability::kBUILD, "PLUGIN_V3ONE_BUILD");
}

nv::IPluginV3OneRuntime& runtimeOf(nv::IPluginV3& plugin) {
  return capability<nv::IPluginV3OneRuntime>(plugin, Capability::kRUNTIME, "PLUGIN_V3ONE_RUNTIME");
}

PluginPointer cloneOf(nv::IPluginV3& plugin) { return adopt(plugin.clone(), "clone"); }

PluginPointer attached(nv::IPluginV3& plugin) {
  static Resources resources;
  return adopt(runtimeOf(plugin).attachToContext(&resources), "attachToContext");
}

// An engine finds its creator again by the names that the plugin reports.
void checkIdentity(nv::IPluginV3& plugin, const nv::IPluginCreatorV3One& creator) {
  const auto& core =
      capability<nv::IPluginV3OneCore>(plugin, Capability::kCORE, "PLUGIN_V3ONE_CORE");
  if (core.getPluginName() != std::string_view(creator.getPluginName()) ||
      core.getPluginVersion() != std::string_view(creator.getPluginVersion()) ||
      core.getPluginNamespace() != std::string_view(creator.getPluginNamespace())) {
    fail("the plugin's name, version or namespace differs from its creator's");
  }
}

size_t bytesOf(const nv::PluginField& field) {
  constexpr size_t kSizes[] = {2, 4, 8, 1, 2, 4, 1, sizeof(nv::Dims), 1, 2, 8, 1};
  const auto type = static_cast<size_t>(field.type);
  if (type >= std::size(kSizes) || field.length < 0)
    fail("field '", field.name, "' cannot be stored");
  return kSizes[type] * field.length;
}

std::string textOf(const nv::Dims& dims) {
  std::string text;
  for (int axis = 0; axis < dims.nbDims; ++axis) text += concat(axis ? ", " : "", dims.d[axis]);
  return "[" + text + "]";
}

}  // namespace

// Each plugin object dies as early as it may, to expose a copy that still points into its source.
Layer::Layer(nv::IPluginCreatorV3One& creator, const nv::PluginFieldCollection& fields,
             std::vector<DynamicDesc> inputs)
    : inputCount_(static_cast<int>(inputs.size())), tensors_(std::move(inputs)) {
  PluginPointer plugin = addToNetwork(creator, fields);
  inferShapes(*plugin);
  plugin = cloneOf(*plugin);
  inferShapes(*plugin);
  plugin = cloneOf(*plugin);
  checkFormats(*plugin);
  const int32_t tactic = chooseTactic(*attached(*plugin));
  plugin = attached(*plugin);
  checkIdentity(*plugin, creator);
  serialize(*plugin, tactic);
  built_ = cloneOf(*plugin);
  plugin.reset();

  plugin_ = adopt(creator.createPlugin("", &serialized_, nv::TensorRTPhase::kRUNTIME),
                  "createPlugin for the runtime");
  check(runtimeOf(*plugin_).setTactic(tactic), "setTactic");
}

PluginPointer Layer::addToNetwork(nv::IPluginCreatorV3One& creator,
                                  const nv::PluginFieldCollection& fields) {
  const PluginPointer plugin =
      adopt(creator.createPlugin("", &fields, nv::TensorRTPhase::kBUILD), "createPlugin");
  const nv::IPluginV3OneBuild& build = buildOf(*plugin);
  outputShapes_.resize(build.getNbOutputs());
  std::vector<nv::DataType> inputTypes, outputTypes(outputCount());
  for (const DynamicDesc& input : tensors_) inputTypes.push_back(input.desc.type);
  check(build.getOutputDataTypes(outputTypes.data(), outputCount(), inputTypes.data(), inputCount_),
        "getOutputDataTypes");
  for (const nv::DataType type : outputTypes) {
    tensors_.push_back({{{}, type, nv::TensorFormat::kLINEAR, -1}, {}, {}, {}});
  }
  return cloneOf(*plugin);
}

void Layer::inferShapes(nv::IPluginV3& plugin) {
  std::vector<nv::DimsExprs> inputs;
  for (int index = 0; index < inputCount_; ++index) {
    inputs.push_back(expressions_.symbolic(index, tensors_[index].desc.dims));
  }
  check(buildOf(plugin).getOutputShapes(inputs.data(), inputCount_, nullptr, 0,
                                        outputShapes_.data(), outputCount(), expressions_),
        "getOutputShapes");
  for (int index = 0; index < outputCount(); ++index) {
    DynamicDesc& output = tensors_[inputCount_ + index];
    output.desc.dims = evaluate(outputShapes_[index], nullptr);
    for (const auto bound : {&DynamicDesc::min, &DynamicDesc::opt, &DynamicDesc::max}) {
      std::vector<nv::Dims> shapes;
      for (const DynamicDesc& tensor : tensors_) shapes.push_back(tensor.*bound);
      output.*bound = evaluate(outputShapes_[index], shapes.data());
    }
  }
}

// As in a strongly typed network. Entries past the position are invalid, so they hold nonsense.
void Layer::checkFormats(nv::IPluginV3& plugin) const {
  nv::IPluginV3OneBuild& build = buildOf(plugin);
  const DynamicDesc nonsense{{{-1, {}}, nv::DataType{-1}, nv::TensorFormat{-1}, 0}, {}, {}, {}};
  std::vector<DynamicDesc> offered(tensors_.size(), nonsense);
  for (int position = 0; position < inputCount_ + outputCount(); ++position) {
    offered[position] = tensors_[position];
    if (!build.supportsFormatCombination(position, offered.data(), inputCount_, outputCount())) {
      fail("the plugin does not accept the type of tensor ", position);
    }
  }
  check(build.getFormatCombinationLimit() < 1, "getFormatCombinationLimit");
  build.getTimingCacheID();
}

void Layer::configure(nv::IPluginV3& plugin) const {
  check(buildOf(plugin).configurePlugin(tensors_.data(), inputCount_, tensors_.data() + inputCount_,
                                        outputCount()),
        "configurePlugin");
}

// The first that the plugin offers, or the default.
int32_t Layer::chooseTactic(nv::IPluginV3& plugin) const {
  configure(plugin);
  nv::IPluginV3OneBuild& build = buildOf(plugin);
  const int32_t count = build.getNbTactics();
  if (count <= 0) return 0;
  std::vector<int32_t> tactics(count);
  check(build.getValidTactics(tactics.data(), count), "getValidTactics");
  return tactics[0];
}

void Layer::serialize(nv::IPluginV3& plugin, int32_t tactic) {
  nv::IPluginV3OneBuild& build = buildOf(plugin);
  nv::IPluginV3OneRuntime& runtime = runtimeOf(plugin);
  configure(plugin);
  check(runtime.setTactic(tactic), "setTactic");
  workspaceBytes_ = build.getWorkspaceSize(tensors_.data(), inputCount_,
                                           tensors_.data() + inputCount_, outputCount());
  build.getMetadataString();
  runtime.getFieldsToSerialize();
  const nv::PluginFieldCollection* fields = runtime.getFieldsToSerialize();
  check(fields == nullptr, "getFieldsToSerialize");
  for (int32_t index = 0; index < fields->nbFields; ++index) {
    nv::PluginField& field = fields_.emplace_back(fields->fields[index]);
    field.data = storage_.emplace_back(static_cast<const char*>(field.data), bytesOf(field)).data();
    field.name = storage_.emplace_back(field.name).c_str();
  }
  serialized_ = {fields->nbFields, fields_.data()};
}

std::vector<nv::PluginTensorDesc> Layer::tensorsFor(const nv::Dims* inputShapes) const {
  std::vector<nv::PluginTensorDesc> tensors;
  for (const DynamicDesc& tensor : tensors_) tensors.push_back(tensor.desc);
  for (int index = 0; index < inputCount_; ++index) {
    const nv::Dims &dims = inputShapes[index], &min = tensors_[index].min,
                   &max = tensors_[index].max;
    bool valid = dims.nbDims == max.nbDims;
    for (int axis = 0; valid && axis < dims.nbDims; ++axis) {
      valid = min.d[axis] <= dims.d[axis] && dims.d[axis] <= max.d[axis];
    }
    if (!valid) {
      fail("input ", index, " has the shape ", textOf(dims), ", but the layer was built for ",
           textOf(min), " to ", textOf(max));
    }
    tensors[index].dims = dims;
  }
  for (int index = 0; index < outputCount(); ++index) {
    tensors[inputCount_ + index].dims = evaluate(outputShapes_[index], inputShapes);
  }
  return tensors;
}

size_t Layer::workspaceBytesFor(const nv::Dims* inputShapes) const {
  std::vector<DynamicDesc> tensors;
  for (const nv::PluginTensorDesc& desc : tensorsFor(inputShapes)) {
    tensors.push_back({desc, desc.dims, desc.dims, desc.dims});
  }
  return buildOf(*built_).getWorkspaceSize(tensors.data(), inputCount_,
                                           tensors.data() + inputCount_, outputCount());
}

PluginPointer Layer::attach() const { return attached(*plugin_); }

Context::Context(const Layer& layer)
    : layer_(layer),
      plugin_(layer.attach()),
      runtime_(runtimeOf(*plugin_)),
      addresses_(layer.inputCount()) {}

void Context::setShapes(const nv::Dims* inputShapes) {
  tensors_.clear();
  tensors_ = layer_.tensorsFor(inputShapes);
  announceShapes();
}

void Context::announceShapes() {
  const int inputCount = layer_.inputCount();
  const int32_t status = runtime_.onShapeChange(tensors_.data(), inputCount,
                                                tensors_.data() + inputCount, layer_.outputCount());
  if (status != 0) tensors_.clear();
  check(status, "onShapeChange");
}

void Context::enqueue(const void* const* inputs, void* const* outputs, void* workspace,
                      cudaStream_t stream) {
  if (tensors_.empty()) fail("the context has no valid shapes: set them first");
  if (!std::equal(addresses_.begin(), addresses_.end(), inputs)) {
    std::copy_n(inputs, addresses_.size(), addresses_.begin());
    announceShapes();
  }
  check(runtime_.enqueue(tensors_.data(), tensors_.data() + layer_.inputCount(), inputs, outputs,
                         workspace, stream),
        "enqueue");
}

}  // namespace fmha::host
