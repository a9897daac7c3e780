// Appending to a string, for the writers.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "formats/json_text.h"
#include "ir/size.h"

namespace graphopt {

struct Quoted {
  std::string_view text;
};

class Output {
 public:
  // Untouched pages cost nothing, whereas growing would hold the text twice.
  explicit Output(size_t generous_size = 0) { text_.reserve(generous_size); }

  Output& operator<<(std::string_view text) {
    text_ += text;
    return *this;
  }
  Output& operator<<(Quoted quoted) {
    AppendQuoted(text_, quoted.text);
    return *this;
  }
  Output& operator<<(std::integral auto integer) {
    const fmt::format_int digits(integer);
    return *this << std::string_view(digits.data(), digits.size());
  }
  Output& operator<<(double number) {
    AppendFloat(text_, number);
    return *this;
  }

  // Calls `write` on each item, with `separator` between them.
  template <class Range, class Write>
  void Join(const Range& items, std::string_view separator, const Write& write) {
    std::string_view before;
    for (const auto& item : items) {
      *this << std::exchange(before, separator);
      write(item);
    }
  }

  std::string Take() && { return std::move(text_); }

 private:
  std::string text_;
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
