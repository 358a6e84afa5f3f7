// A custom-op library that declares the plugins as ONNX Runtime's TensorRT provider does: one
// variadic input and one variadic output, of any and mixed types. Its kernels do nothing.
// The wheel has no headers, so this spells out the little that it needs of the C API's version 14.
#include <cstddef>
#include <cstdint>

namespace {

constexpr uint32_t kVersion = 14;
constexpr int kAnyType = 0, kVariadic = 2, kDefaultMemory = 0;
enum Slot { kCreateCustomOpDomain = 26, kCustomOpDomainAdd, kAddCustomOpDomain };

struct ApiBase {
  void* const* (*getApi)(uint32_t version);
};

template <typename Result, auto value>
Result constant() {
  return value;
}

struct CustomOp {
  uint32_t version = kVersion;
  const void* (*createKernel)(const CustomOp*) = [](const CustomOp* op) -> const
      void* { return op; };
  const char* (*getName)(const CustomOp*) = [](const CustomOp* op) { return op->name; };
  const char* (*provider)() = constant<const char*, nullptr>;
  int (*inputType)() = constant<int, kAnyType>;
  size_t (*inputCount)() = constant<size_t, 1>;
  int (*outputType)() = constant<int, kAnyType>;
  size_t (*outputCount)() = constant<size_t, 1>;
  void (*compute)() = [] {};
  void (*destroyKernel)() = [] {};
  int (*inputCharacteristic)() = constant<int, kVariadic>;
  int (*outputCharacteristic)() = constant<int, kVariadic>;
  int (*inputMemory)() = constant<int, kDefaultMemory>;
  int (*leastInputs)() = constant<int, 1>;
  int (*inputsAreAlike)() = constant<int, 0>;
  int (*leastOutputs)() = constant<int, 1>;
  int (*outputsAreAlike)() = constant<int, 0>;
  void* laterMembers[16] = {};
  const char* name;

  CustomOp(const char* opType) : name(opType) {}
};

const CustomOp kOps[] = {"FmhaAttention", "FmhaPackMask", "FmhaKvAppend", "FmhaBatchedGemm"};

}  // namespace

// Returns null, or the status of the call that failed.
extern "C" void* RegisterCustomOps(void* options, const ApiBase* base) {
  const auto call = [api = base->getApi(kVersion)](Slot slot, const void* a, const void* b) {
    return reinterpret_cast<void* (*)(const void*, const void*)>(api[slot])(a, b);
  };
  void* domain = nullptr;
  if (void* status = call(kCreateCustomOpDomain, "trt.plugins", &domain)) return status;
  for (const CustomOp& op : kOps) {
    if (void* status = call(kCustomOpDomainAdd, domain, &op)) return status;
  }
  return call(kAddCustomOpDomain, options, domain);
}
