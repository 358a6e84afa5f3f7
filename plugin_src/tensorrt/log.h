#pragma once

#include "tensorrt/api.h"

namespace fmha::trt {

using Severity = nv::ILogger::Severity;

// Remembers the finder. A process may hold several runtimes; each keeps its latest one.
void addLoggerFinder(nv::ILoggerFinder* finder) noexcept;

// Writes "subject: message" to the logger of the runtime that called in on this thread. Without
// one, warnings and errors go to stderr.
void log(Severity severity, const char* subject, const char* message) noexcept;

}  // namespace fmha::trt
