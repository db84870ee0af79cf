#pragma once

#include <string>

#include "mstore/monitor.hpp"

namespace mstore {

/// Tells this thread's `Monitor`, which may throw to stop the work.
void report_progress(const Progress& progress);
void report_warning(const std::string& message);
/// Tells the user at once, on standard error, of something that is no fault.
void report_notice(const std::string& message);

}  // namespace mstore
