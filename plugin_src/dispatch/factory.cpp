#include "dispatch/factory.h"

#include <memory>

#include "base/error.h"
#include "dispatch/family.h"

namespace fmha {
namespace {

void checkDriver(const Variant& image, int cuda) {
  if (cuda >= image.driver.cuda) return;
  const bool wrongMajor = cuda / 1000 == 12 && image.driver.cuda / 1000 > 12;
  fail("the driver supports CUDA ", cuda / 1000, ".", cuda % 1000 / 10, ", but ",
       image.ptx ? "the PTX of " : "", image.name, " needs ", image.driver.name,
       " or later: install that",
       wrongMajor ? ", or build the plugin again with TRT_FMHA_CUDA=12" : "");
}

}  // namespace

Factory& Factory::current() {
  unsigned long long id = 0;
  check(driver().cuCtxGetId(nullptr, &id), "find this thread's CUDA context");
  static std::mutex mutex;
  // Never destroyed: plugins may outlive the library's static objects at exit.
  static auto& factories = *new std::unordered_map<unsigned long long, std::unique_ptr<Factory>>;
  const std::lock_guard lock(mutex);
  std::unique_ptr<Factory>& factory = factories[id];
  if (!factory) factory.reset(new Factory);
  return *factory;
}

Factory::Factory() {
  CUdevice device = 0;
  check(driver().cuCtxGetDevice(&device), "find the context's GPU");
  const auto read = [&](CUdevice_attribute attribute) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, attribute, device), "describe the GPU");
    return value;
  };
  device_.sm = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
               read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  device_.multiprocessors = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  device_.sharedPerBlock = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  device_.sharedPerMultiprocessor = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  device_.l2Bytes = read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  check(driver().cuDriverGetVersion(&device_.cuda), "find the driver's version");
}

CUfunction Factory::kernel(const Variant& variant) {
  const std::lock_guard lock(mutex_);
  if (const auto found = kernels_.find(&variant); found != kernels_.end()) return found->second;
  checkDriver(variant, device_.cuda);
  const CaptureExemption exemption;
  const std::string action = concat("load ", variant.name);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  check(driver().cuModuleLoadData(&module, variant.image), action.c_str());
  check(driver().cuModuleGetFunction(&function, module, variant.name), action.c_str());
  if (isAttention(variant.family) || variant.family == Family::kGemm) {
    check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      device_.sharedPerBlock),
          "give a kernel its shared memory");
  }
  return kernels_[&variant] = function;
}

uint32_t* Factory::takeCounter() {
  constexpr size_t kBatch = 64;
  constexpr size_t kSpacing = kCounters * sizeof(uint32_t);
  const std::lock_guard lock(mutex_);
  if (freeCounters_.empty()) {
    freeCounters_.reserve(counters_ += kBatch);
    const CaptureExemption exemption;
    CUdeviceptr memory = 0;
    CUstream stream = nullptr;
    check(driver().cuMemAlloc(&memory, kBatch * kSpacing), "allocate the kernels' counters");
    check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
    CUresult result = driver().cuMemsetD8Async(memory, 0, kBatch * kSpacing, stream);
    if (result == CUDA_SUCCESS) result = driver().cuStreamSynchronize(stream);
    driver().cuStreamDestroy(stream);
    check(result, "clear the kernels' counters");
    for (size_t i = 0; i < kBatch; ++i) {
      freeCounters_.push_back(reinterpret_cast<uint32_t*>(memory + i * kSpacing));
    }
  }
  uint32_t* counter = freeCounters_.back();
  freeCounters_.pop_back();
  return counter;
}

// Goes to the far end, so that it is the last to be taken again: its last launch may still run.
// The capacity is reserved, so this cannot throw.
void Factory::giveBack(uint32_t* counter) noexcept {
  const std::lock_guard lock(mutex_);
  freeCounters_.insert(freeCounters_.begin(), counter);
}

}  // namespace fmha
