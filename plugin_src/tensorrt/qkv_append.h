// What the input `qkv` adds to FmhaKvAppend: norms, RoPE, and Q as an output. Each function throws
// Error to refuse.
#pragma once

#include "kernels/common/kv_append.h"
#include "operator_tables.h"
#include "tensorrt/input_list.h"
#include "tensorrt/layout.h"

namespace fmha::trt::qkv {

// For any node, with `qkv` or without.
void checkAttributes(const KvAppendAttributes& attributes, const InputList& inputs);

// Checks the shapes of the tables and the weights.
Shape queriesShape(const KvAppendAttributes& attributes, const InputList& inputs,
                   const std::vector<Shape>& shapes, const Extent& tokens);

// All but the addresses and `append`.
QkvAppendParams paramsOf(const KvAppendAttributes& attributes, const Layout& layout,
                         const Extent& tokens, DType given);

void bind(QkvAppendParams& params, const InputList& inputs, const void* const* addresses,
          void* queries);

}  // namespace fmha::trt::qkv
