// Stories in words, as `explain` prints them and the report shows them.
#pragma once

#include <string>
#include <vector>

#include "explain/story.h"

namespace graphopt {

using Lines = std::vector<std::string>;

// "model.py:41 in ups.3: y = up(x)", or as much of it as is known.
std::string DescribeLocation(const Location& location);
std::string InUnits(double bytes);

// Whether every step is one that any node takes, which leaves "why not?" unanswered.
bool IsRoutine(const RecordIndex& index, const Story& story);

// `subjects` are nodes that some run was given, and `story` is what became of them.
Lines NarrateFate(RecordIndex& index, absl::Span<const OriginId> subjects, const Story& story);
// `story` is where the output's `item` comes from.
Lines NarrateDescent(RecordIndex& index, const Item& item, const Story& story);
// For one slice of a batched node.
Lines NarrateSlice(RecordIndex& index, const Item& item, size_t slice);
// What one pass applied and declined: these of its decisions, by rule or reason and then by line.
Lines NarrateDecisions(RecordIndex& index, std::string_view pass,
                       absl::Span<const Decision* const> decisions);

}  // namespace graphopt
