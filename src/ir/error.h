// The two ways in which a parser or an op's rule stops early. Both stay inside the library: its
// entry points turn them into an absl::Status, and the rewriter turns them into a remark.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace graphopt {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The input is wrong: PyTorch would raise too.
struct Invalid : Error {
  using Error::Error;
};

// The input may well be right, but graphopt cannot tell what it does.
struct Undecided : Error {
  using Error::Error;
};

// These two end a run, so they are no Errors, which a rule would take for a refusal.
struct PluginFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct Cancelled : std::runtime_error {
  Cancelled() : std::runtime_error("the run was cancelled") {}
};

template <class... Args>
[[noreturn]] void Fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Invalid(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void GiveUp(fmt::format_string<Args...> format, Args&&... args) {
  throw Undecided(fmt::format(format, std::forward<Args>(args)...));
}

// Runs `work`, and prefixes any failure with `place()`.
template <class Place, class Work>
decltype(auto) At(const Place& place, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    Fail("{}: {}", place(), error.what());
  }
}

// "; did you mean 'x'?" for a likely typo, otherwise the list of choices.
std::string Suggest(std::string_view typed, const std::vector<std::string>& choices);

}  // namespace graphopt
