// JSON's syntax, without a document tree.
#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/types/span.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graphopt {

// Whether it is ASCII, and stands for itself between quotes.
inline bool IsPlainInString(char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }
std::string Quote(std::string_view text);
std::string Unquote(std::string_view quoted);
void CheckUtf8(std::string_view text);
std::string DescribePlace(std::string_view text, size_t offset);  // "line 3, column 7"
// A finite number that reads back as the same float, and never as an integer.
std::string SpellFloat(double value);

// A parsed value, as a flat list of tokens.
struct JsonTape {
  enum class Kind : uint8_t { kNull, kBool, kInteger, kFloat, kString, kArray, kObject, kStreamed };
  struct Token {
    Kind kind;
    uint32_t end;           // The index after its last descendant.
    size_t offset, length;  // In `text`: a string's contents, or a float's digits.
    int64_t integer;
    double real;
  };
  std::vector<Token> tokens;  // In an object, keys alternate with values.
  std::string text;
};

// A place on a tape. Asking for the wrong kind throws Invalid.
class Json {
 public:
  using Kind = JsonTape::Kind;
  Json(const JsonTape& tape, uint32_t index) : tape_(&tape), index_(index) {}

  Kind kind() const { return token().kind; }
  bool flag() const { return Expect(Kind::kBool).integer != 0; }
  int64_t integer() const;  // Also takes 8.0.
  double real() const;
  std::string_view string() const;
  std::optional<size_t> streamed() const;  // The number of the long array that stood here.
  absl::InlinedVector<Json, 8> items() const;
  absl::InlinedVector<std::pair<std::string_view, Json>, 8> members() const;

  // The values under `keys`, in their order. Any other key is an error.
  template <size_t N>
  std::array<std::optional<Json>, N> Fields(const std::string_view (&keys)[N]) const {
    std::array<std::optional<Json>, N> values;
    FindFields(keys, absl::MakeSpan(values));
    return values;
  }
  std::optional<Json> Find(std::string_view key) const;

  std::string Dump() const;

 private:
  const JsonTape::Token& token() const { return tape_->tokens[index_]; }
  const JsonTape::Token& Expect(Kind expected) const;
  std::string_view text() const { return {tape_->text.data() + token().offset, token().length}; }
  Json next() const { return {*tape_, token().end}; }
  void FindFields(absl::Span<const std::string_view> keys,
                  absl::Span<std::optional<Json>> values) const;
  void AppendTo(std::string& out) const;

  const JsonTape* tape_;
  uint32_t index_;
};

// Parses a document, but hands each item of a long array to `on_item` instead of keeping it. Those
// are the arrays whose path of keys `is_long` accepts; on the tape, each is replaced by its number
// in the order of the document.
struct JsonStream {
  std::function<bool(absl::Span<const std::string_view> path)> is_long;
  std::function<void(size_t array, Json item)> on_item;
};
// `hint` ends the message of a syntax error.
JsonTape ParseJson(std::string_view text, const JsonStream& stream = {},
                   std::string_view hint = {});

}  // namespace graphopt
