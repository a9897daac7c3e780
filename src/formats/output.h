// Appending text, for the writers.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>

#include "formats/json_text.h"
#include "formats/streamed_files.h"
#include "ir/size.h"

namespace graphopt {

struct Quoted {
  std::string_view text;
};

class Output {
 public:
  Output() = default;
  // The text then goes to `sink` at each `Flush`, so it is never held whole.
  explicit Output(ByteSink sink) : sink_(std::move(sink)) {}

  Output& operator<<(std::string_view text) {
    const size_t size = text_.size();
    text_.resize(size + text.size());
    if (!text.empty()) std::memcpy(text_.data() + size, text.data(), text.size());
    return *this;
  }
  Output& operator<<(Quoted quoted) {
    if (!std::ranges::all_of(quoted.text, [](char c) { return IsPlainInString(c); }))
      return *this << Quote(quoted.text);
    return *this << "\"" << quoted.text << "\"";
  }
  Output& operator<<(std::integral auto integer) {
    const fmt::format_int digits(integer);
    return *this << std::string_view(digits.data(), digits.size());
  }
  Output& operator<<(double number) { return *this << SpellFloat(number); }

  // Calls `write` on each item, with `separator` between them.
  template <class Range, class Write>
  void Join(const Range& items, std::string_view separator, const Write& write) {
    std::string_view before;
    for (const auto& item : items) {
      *this << std::exchange(before, separator);
      write(item);
    }
  }

  // Writing alone never calls the sink, which may throw, since destructors write too.
  void Flush() {
    sink_({text_.data(), text_.size()});
    text_.clear();
  }
  void FlushIfLong() {
    if (text_.size() >= kPieceBytes && sink_) Flush();
  }
  std::string Take() && { return fmt::to_string(text_); }

 private:
  static constexpr size_t kPieceBytes = 1 << 17;

  fmt::memory_buffer text_;
  ByteSink sink_;
};

// Writes a JSON object's braces and keys.
class Object {
 public:
  explicit Object(Output& out) : out_(out) { out_ << "{"; }
  ~Object() { out_ << "}"; }
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  Output& Key(std::string_view key) {
    return out_ << std::exchange(separator_, ", ") << Quoted{key} << ": ";
  }
  void Text(std::string_view key, std::string_view text) {
    if (!text.empty()) Key(key) << Quoted{text};
  }

 private:
  Output& out_;
  std::string_view separator_;
};

inline constexpr std::string_view kItemPerLine = "\n  ";

template <class Range, class Write>
void WriteList(Output& out, const Range& items, const Write& write, std::string_view lead = "") {
  out << "[" << (std::empty(items) ? "" : lead);
  out.Join(items, lead.empty() ? ", " : ",\n  ", write);
  out << "]";
}

}  // namespace graphopt
