// Why a rewrite is declined. These are the rewriter's, and those of several passes. A pass declares
// its own beside its rules, and lists them in `Pass::reasons`.
#pragma once

#include <array>
#include <string_view>

namespace graphopt {

struct Reason {
  std::string_view code;
  std::string_view meaning;
  std::string_view advice;  // What a model's author can do about it.
};

inline constexpr Reason kUnprofitable{"unprofitable", "The cost model expects no gain.",
                                      "The cost model expects no gain at these sizes on this "
                                      "target. To measure for yourself, set profit=always."};
inline constexpr Reason kTunedOff{
    "tuned-off", "The tuning table says never.",
    "Remove its line from the table, and graphopt.tune measures it again."};
inline constexpr Reason kNotProvable{
    "not-provable", "A size, a type or an argument is not known well enough.",
    "Give the sizes or types that are missing: make the axis static, or narrow its range."};
inline constexpr Reason kTypeChanges{
    "type-changes", "The replacement would have another dtype, shape, device or requires_grad.",
    "Give the operands one dtype and device before this line, and leave out empty ones."};
inline constexpr Reason kStridesVisible{
    "strides-visible",
    "It would have other strides, or its gradient would, and something can see them.",
    "Write reshape for view there, or call contiguous() just before the layout is seen."};
inline constexpr Reason kCopyObservable{
    "copy-observable",
    "A copy cannot become a view: it is returned, one side is written later, an unknown op sees "
    "its offset, or autograd would save the caller's tensor.",
    "Write out of place, or return another tensor, and the copy can go. One for an unknown op or "
    "for autograd must stay."};
inline constexpr Reason kAliasObservable{
    "alias-observable",
    "A view must keep sharing its operand's storage, or inputs would get views of one gradient.",
    "Write out of place, or clone() the result where it need not share storage."};
inline constexpr Reason kOperandWritten{
    "operand-written",
    "An operand may be written between the calls, or before the backward reads it.",
    "Write out of place, or move the write or the unknown op after these calls."};
inline constexpr Reason kResultWritten{
    "result-written", "A result is written, so nothing else may share or repeat it.",
    "Write out of place, so that both uses can share one result."};
inline constexpr Reason kResultsApart{
    "results-apart",
    "One result of a fusion is used before all that the fusion reads has been computed.",
    "Compute the operands first, or use that result later."};
inline constexpr Reason kGradientPathsDiffer{
    "gradient-paths-differ",
    "The values feed different results, so a gradient could turn from None to zeros, or back.",
    "Siblings must feed the same outputs, through known ops. Try computing the loss inside the "
    "graph."};
inline constexpr Reason kStopsGradient{
    "stops-gradient", "The call runs under no_grad, or detaches something that is written later.",
    "This call decides where gradients flow. If that is not meant, move it out of no_grad, or "
    "write out of place."};
inline constexpr Reason kWritten{
    "written", "The saved tensor is written.",
    "Write out of place, so that the saved value stays as it was made."};
inline constexpr Reason kFreesNothing{
    "frees-nothing", "An input, a result or another saved value keeps its storage alive anyway.",
    "An input or a weight needs no remedy. For a view, see why the value that it views stays."};
inline constexpr Reason kTooSmall{"too-small",
                                  "The saved tensor or the weight is under the threshold.",
                                  "Lower the pass's size_in_mb to include it."};
inline constexpr Reason kSizeUndecided{
    "size-undecided", "A symbolic size may be under the threshold.",
    "Give the symbolic size a lower bound, or set the pass's if_undecided=apply."};
inline constexpr Reason kExcluded{"excluded", "The options leave it out.",
                                  "Change the pass's options to take it."};
inline constexpr Reason kTargetLacks{
    "target-lacks", "The target has no hardware for the rewrite.",
    "Choose a target that has the feature: `graphopt targets` lists them."};
inline constexpr Reason kNeedsMemory{
    "needs-memory", "After autograd, batching them would raise the peak of memory too far.",
    "Raise max_memory_growth, if there is memory to spare."};

inline constexpr std::array kSharedReasons = {
    kUnprofitable,   kTunedOff,        kNotProvable,    kTypeChanges,   kStridesVisible,
    kCopyObservable, kAliasObservable, kOperandWritten, kResultWritten, kGradientPathsDiffer,
    kStopsGradient,  kWritten,         kFreesNothing,   kTooSmall,      kSizeUndecided,
    kExcluded,       kTargetLacks,     kNeedsMemory,    kResultsApart};

}  // namespace graphopt
