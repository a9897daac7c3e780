// The text form, for people and for tests: docs/format.md. It holds all that the JSON does.
#pragma once

#include <string>
#include <string_view>

#include "formats/history.h"
#include "formats/record.h"
#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

// Throws Invalid, naming the place and the cause.
Module ParseText(std::string_view text, const OpTable& ops);
std::string PrintText(const Module& module, History history = History::kKeep);
// One node, without its type and its annotations.
std::string PrintNode(const Module& module, const NodeRecord& node);

// Whether `text` opens as the text form does.
bool IsTextForm(std::string_view text);

// Whether a node with this name would be mistaken for a keyword or a literal.
bool IsReservedWord(std::string_view name);

}  // namespace graphopt
