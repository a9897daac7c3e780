// An optimization record as three files of an artifacts folder: docs/provenance.md.
#pragma once

#include "explain/folder.h"
#include "explain/optimization_record.h"

namespace graphopt {

void AddRecordFiles(const OptimizationRecord& record, Files& files);
// Throws Invalid, naming the file and the cause.
OptimizationRecord LoadRecord(const std::filesystem::path& folder);

}  // namespace graphopt
