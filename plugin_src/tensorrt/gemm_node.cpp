#include "tensorrt/gemm_node.h"

#include <cmath>

#include "tensorrt/quantised.h"

namespace fmha::trt {
namespace {

using nv::DataType;

bool hasBatch(const std::string& layout) { return layout.find('b') != std::string::npos; }

// 0 for an axis that the layout lacks.
int64_t strideOf(char axis, const std::string& layout, const Shape& shape) {
  const size_t position = layout.find(axis);
  if (position == std::string::npos) return 0;
  int64_t stride = 1;
  for (size_t inner = position + 1; inner < shape.size(); ++inner) stride *= shape[inner].value();
  return stride;
}

gemm::MatrixStrides stridesOf(char rows, const std::string& layout, const Shape& shape) {
  return {strideOf('b', layout, shape), strideOf(rows, layout, shape)};
}

void checkChoice(const char* name, const std::string& value,
                 const std::vector<const char*>& choices, const char* when = "") {
  std::string known;
  for (const char* choice : choices) {
    if (value == choice) return;
    known += concat(known.empty() ? "'" : " or '", choice, "'");
  }
  fail("attribute '", name, "' is '", value, "': give ", known, when);
}

double productOfScales(const BatchedGemmAttributes& attributes) {
  return double{attributes.aScale} * attributes.bScale * attributes.outScale;
}

}  // namespace

GemmNode::GemmNode(FieldReader& fields) {
  BatchedGemmAttributes::visit(attributes_, fields);
  inputs_ = InputList(attributes_.inputs, kInputs);
  if (!has(kA) || !has(kB)) inputs_.refuse("it must hold a and b");
  if (has(kMOffsets) && has(kNOffsets)) inputs_.refuse("give m_offsets or n_offsets, not both");
  activations_ = {kA, kABlockScales, attributes_.aLayout, 'm'};
  weights_ = {kB, kBBlockScales, attributes_.bLayout, 'n'};
  if (has(kNOffsets)) std::swap(activations_, weights_);

  const std::string& type = attributes_.outType;
  checkChoice("out_type", type, {"float16", "bfloat16", "e4m3"});
  outType_ = type == "float16" ? DType::kF16 : type == "bfloat16" ? DType::kBF16 : DType::kE4M3;
  checkLayouts();
  checkScales();
}

void GemmNode::checkLayouts() const {
  const BatchedGemmAttributes& a = attributes_;
  if (has(kMOffsets)) checkChoice("a_layout", a.aLayout, {"mk"}, " beside m_offsets");
  if (has(kNOffsets)) checkChoice("b_layout", a.bLayout, {"nk"}, " beside n_offsets");
  checkChoice("a_layout", a.aLayout, {"bmk", "mbk", "mk"});
  checkChoice("b_layout", a.bLayout, {"bnk", "nbk", "nk"});
  if (!isRagged() && (hasBatch(a.aLayout) || hasBatch(a.bLayout))) {
    checkChoice("out_layout", a.outLayout, {"bmn", "mbn", "bnm", "nbm"});
  } else {
    checkChoice("out_layout", a.outLayout, {"mn", "nm"},
                isRagged() ? " beside offsets" : ", as neither operand has a b axis");
  }
}

void GemmNode::checkScales() const {
  const BatchedGemmAttributes& a = attributes_;
  for (const auto& [name, value] :
       {std::pair("a_scale", a.aScale), {"b_scale", a.bScale}, {"out_scale", a.outScale}}) {
    if (!(value > 0)) fail("attribute '", name, "' is ", value, ": give a positive number");
  }
  if (const double product = productOfScales(a); product < 0x1p-126 || product > 0x1p127) {
    fail("a_scale x b_scale x out_scale is ", product, ": keep it within the range of FP32");
  }
  if (a.outputBlockScales == 0) return;
  if (a.outputBlockScales != 1) {
    fail("attribute 'output_block_scales' is ", a.outputBlockScales, ": give 0 or 1");
  }
  checkChoice("out_type", a.outType, {"e4m3"}, " beside output_block_scales");
  if (a.outLayout.back() != weights_.rows) {
    fail("attribute 'out_layout' is '", a.outLayout, "', but output_block_scales has its blocks ",
         "along ", weights_.rows, ": put that axis last");
  }
}

void GemmNode::checkTypes(const Types& types) const {
  for (size_t index = 0; index < types.size(); ++index) {
    const int role = inputs_.roleAt(index);
    const DataType wanted = kInputs[role].fixedType;
    if (types[index] == wanted) continue;
    fail("input '", inputs_.nameOf(role), "' is ", nameOf(types[index]), ": ",
         wanted == DataType::kFP8 ? "quantise" : "cast", " it to ", nameOf(wanted));
  }
}

Types GemmNode::outputTypes() const {
  if (attributes_.outputBlockScales) return {DataType::kFP8, DataType::kFLOAT};
  return {tensorType(outType_)};
}

Shape GemmNode::shapeIn(const std::string& layout, Sizes sizes, const std::string& inBlocks) {
  for (const char axis : inBlocks) sizes[axis] = sizes[axis].ceilDiv(gemm::kBlock);
  Shape shape;
  for (const char axis : layout) shape.push_back(sizes[axis]);
  return shape;
}

GemmNode::Sizes GemmNode::sizesOf(const std::vector<Shape>& shapes) const {
  const auto shapeOf = [&](int role) -> const Shape& { return shapes[inputs_[role]]; };
  const auto refuse = [&](int role, const auto&... remedy) {
    fail("input '", inputs_.nameOf(role), "' has the shape ", shapeOf(role), ": ", remedy...);
  };
  Sizes sizes;
  std::string seen;
  for (const Operand* operand : {&activations_, &weights_}) {
    const Shape& shape = shapeOf(operand->values);
    const std::string& layout = operand->layout;
    if (shape.size() != layout.size()) {
      refuse(operand->values, "its layout '", layout, "' needs ", layout.size(), " axes");
    }
    for (size_t position = 0; position < layout.size(); ++position) {
      const char axis = layout[position];
      const bool shared = seen.find(axis) != std::string::npos;
      if (shared && !sizes[axis].mayEqual(shape[position])) {
        refuse(operand->values, "its ", axis, " axis must have the other operand's size, ",
               sizes[axis]);
      }
      if (!shared || shape[position].known()) sizes[axis] = shape[position];
    }
    seen += layout;
  }
  if (sizes.k.known() && (sizes.k.value() == 0 || sizes.k.value() % 16 != 0)) {
    refuse(kA, "its last axis must be a positive multiple of 16: pad both operands with zeros");
  }

  if (isRagged()) {
    const Shape& shape = shapeOf(offsets());
    if (shape.size() != 1 || (shape[0].known() && shape[0].value() < 2)) {
      refuse(offsets(), "it must be [batch + 1], with a batch of at least 1");
    }
    const Dim batch = shape[0].known() ? shape[0].value() - 1 : -1;
    if (hasBatch(weights_.layout) && !sizes.b.mayEqual(batch)) {
      refuse(offsets(), "it must be [batch + 1], and the batch is ", sizes.b);
    }
    if (batch.known() || !hasBatch(weights_.layout)) sizes.b = batch;
  }
  for (const Role role : {kAScale, kBScale, kOutScale}) {
    if (!has(role) || shapeOf(role).empty()) continue;
    if (!mayEqual(shapeOf(role), {1}) && !mayEqual(shapeOf(role), {sizes.b})) {
      refuse(role, "it must be a scalar, [1], or [", sizes.b, "] for one scale in each batch");
    }
  }
  for (const Operand* operand : {&activations_, &weights_}) {
    if (!has(operand->blockScales)) continue;
    const bool square = operand == &weights_;
    const Shape wanted = shapeIn(operand->layout, sizes, square ? concat('k', weights_.rows) : "k");
    if (!mayEqual(shapeOf(operand->blockScales), wanted)) {
      refuse(operand->blockScales, "it must be ", wanted, ", for blocks of ",
             square ? gemm::kBlock : 1, " x ", gemm::kBlock);
    }
  }
  return sizes;
}

std::vector<Shape> GemmNode::outputShapes(const std::vector<Shape>& shapes) const {
  const Sizes sizes = sizesOf(shapes);
  std::vector<Shape> outputs{shapeIn(attributes_.outLayout, sizes)};
  if (attributes_.outputBlockScales) {
    outputs.push_back(shapeIn(attributes_.outLayout, sizes, {weights_.rows}));
  }
  return outputs;
}

gemm::Problem GemmNode::problemOf(const std::vector<Shape>& shapes) const {
  Sizes sizes = sizesOf(shapes);
  const std::vector<Shape> outputs = outputShapes(shapes);
  const auto stridesIn = [&](const Operand& operand, Role role) {
    return has(role) ? stridesOf(operand.rows, operand.layout, shapes[inputs_[role]])
                     : gemm::MatrixStrides{};
  };
  gemm::Problem problem;
  problem.ragged = isRagged();
  problem.blockScaled = has(kABlockScales) || has(kBBlockScales);
  gemm::Shape& shape = problem.shape;
  shape.batch = static_cast<int32_t>(sizes.b.value());
  shape.tokens = static_cast<int32_t>(sizes[activations_.rows].value());
  shape.channels = static_cast<int32_t>(sizes[weights_.rows].value());
  shape.depth = static_cast<int32_t>(sizes.k.value());
  shape.outType = outType_;
  shape.scale = static_cast<float>(productOfScales(attributes_));
  shape.activations = stridesIn(activations_, activations_.values);
  shape.weights = stridesIn(weights_, weights_.values);
  shape.activationScales = stridesIn(activations_, activations_.blockScales);
  shape.weightScales = stridesIn(weights_, weights_.blockScales);
  shape.out = stridesOf(activations_.rows, attributes_.outLayout, outputs.front());
  shape.outScales = stridesOf(activations_.rows, attributes_.outLayout, outputs.back());
  shape.outChannelStride = strideOf(weights_.rows, attributes_.outLayout, outputs.front());
  for (const Role role : {kAScale, kBScale, kOutScale}) {
    shape.factorStrides[role - kAScale] =
        has(role) && !shapes[inputs_[role]].empty() && shapes[inputs_[role]][0].value() > 1;
  }
  return problem;
}

gemm::Buffers GemmNode::buffersOf(const void* const* inputs, void* const* outputs) const {
  const auto input = [&](int role) { return has(role) ? inputs[inputs_[role]] : nullptr; };
  const auto floats = [&](int role) { return static_cast<const float*>(input(role)); };
  checkAligned("a", input(kA));
  checkAligned("b", input(kB));
  return {input(activations_.values),
          input(weights_.values),
          floats(activations_.blockScales),
          floats(weights_.blockScales),
          {floats(kAScale), floats(kBScale), floats(kOutScale)},
          static_cast<const int32_t*>(input(offsets())),
          outputs[0],
          attributes_.outputBlockScales ? static_cast<float*>(outputs[1]) : nullptr};
}

}  // namespace fmha::trt
