// The graph file format: docs/format.md.
#pragma once

#include <string>
#include <string_view>

#include "formats/history.h"
#include "formats/streamed_files.h"
#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

// A tracer has run every call. Where one breaks an op's rule, the rule or the tracer is at fault,
// so that call is read as an unknown op, and is no error.
enum class Author : uint8_t { kAnyone, kTracer };

// Throws Invalid, naming the place and the cause.
Module ReadJson(std::string_view text, const OpTable& ops, Author author = Author::kAnyone);
std::string WriteJson(const Module& module, History history = History::kKeep);
// The same text, for a file. `module` must outlive it.
ByteSource StreamJson(const Module& module, History history = History::kKeep);

}  // namespace graphopt
