#pragma once

#include <sstream>
#include <stdexcept>

namespace fmha {

// A refusal or a failure, with its cause and remedy. Every C or TensorRT entry point catches it.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace fmha
