// Judges the types of a node's inputs against the combinations that it accepts.
#pragma once

#include "tensorrt/input_list.h"
#include "tensorrt/operator.h"

namespace fmha::trt {

// Each form has a type for every input. Throws Error unless one starts with `given`. The message
// ends with `purpose`, such as " for an FP4 cache", or with the inputs that ruled a type out.
void checkTypeForms(const InputList& inputs, const std::vector<Types>& forms, const Types& given,
                    const char* purpose);

}  // namespace fmha::trt
