#include "formats/json_text.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "ir/error.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

using Kind = JsonTape::Kind;

std::string_view Describe(Kind kind) {
  constexpr std::array<std::string_view, 8> kNames = {"null",      "true or false", "an integer",
                                                      "a number",  "a string",      "a list",
                                                      "an object", "a list"};
  return kNames[static_cast<size_t>(kind)];
}

// Receives nlohmann's events, whose names it dictates.
class TapeRecorder {
 public:
  TapeRecorder(std::string_view text, const JsonStream& stream, std::string_view hint)
      : text_(text), hint_(hint), stream_(stream) {}
  JsonTape Finish() && { return std::move(tape_); }

  bool null() { return Leaf(Kind::kNull); }
  bool boolean(bool flag) { return Leaf(Kind::kBool, {}, flag ? 1 : 0); }
  bool number_integer(int64_t integer) { return Leaf(Kind::kInteger, {}, integer); }
  bool number_unsigned(uint64_t integer) {
    if (integer <= INT64_MAX) return number_integer(static_cast<int64_t>(integer));
    return number_float(static_cast<double>(integer), std::to_string(integer));
  }
  bool number_float(double real, const std::string& digits) {
    return Leaf(Kind::kFloat, digits, 0, real);
  }
  bool string(const std::string& text) { return Leaf(Kind::kString, text); }
  bool key(const std::string& text) { return Leaf(Kind::kString, text); }
  static bool binary(const nlohmann::json::binary_t&) { return false; }

  bool start_object(size_t) { return Open(Kind::kObject); }
  bool end_object() { return Close(); }
  bool start_array(size_t) {
    Open(Kind::kArray);
    if (long_depth_ == 0 && stream_.is_long && IsLong()) {
      long_depth_ = open_.size();
      kept_text_ = tape_.text.size();
    }
    return true;
  }
  bool end_array() {
    if (open_.size() == long_depth_) {
      long_depth_ = 0;
      tape_.tokens.back().kind = Kind::kStreamed;
      tape_.tokens.back().integer = static_cast<int64_t>(long_arrays_++);
    }
    return Close();
  }

  bool parse_error(size_t position, const std::string& token,
                   const nlohmann::json::exception& error) const {
    std::string_view message = error.what();
    const bool has_place = message.find(", column ") < message.find(": ");
    message.remove_prefix(has_place ? message.find(": ") + 2 : message.find("] ") + 2);
    // The library echoes all that it has read since the last string, which need not be text.
    const std::string cause =
        absl::StrReplaceAll(std::string(message), {{fmt::format("; last read: '{}'", token), ""}});
    Fail("{}: {:.200}{}{}", DescribePlace(text_, position - 1), cause, hint_.empty() ? "" : ". ",
         hint_);
  }

 private:
  uint32_t size() const { return static_cast<uint32_t>(tape_.tokens.size()); }

  void Push(Kind kind, std::string_view text, int64_t integer, double real) {
    tape_.tokens.push_back({kind, size() + 1, tape_.text.size(), text.size(), integer, real});
    tape_.text += text;
  }
  bool Leaf(Kind kind, std::string_view text = {}, int64_t integer = 0, double real = 0) {
    Push(kind, text, integer, real);
    return Completed();
  }
  bool Open(Kind kind) {
    if (open_.size() >= kMaxNesting) Fail("the JSON is nested over {} levels deep", kMaxNesting);
    open_.push_back(size());
    Push(kind, {}, 0, 0);
    return true;
  }
  bool Close() {
    tape_.tokens[open_.back()].end = size();
    open_.pop_back();
    return Completed();
  }
  bool Completed() {
    if (long_depth_ != 0 && open_.size() == long_depth_) {
      stream_.on_item(long_arrays_, Json(tape_, open_.back() + 1));
      tape_.tokens.resize(open_.back() + 1);
      tape_.text.resize(kept_text_);
    }
    return true;
  }
  bool IsLong() const {
    std::vector<std::string_view> path;
    for (size_t level = 1; level < open_.size(); ++level) {
      if (tape_.tokens[open_[level - 1]].kind != Kind::kObject) return false;
      path.push_back(Json(tape_, open_[level] - 1).string());
    }
    return stream_.is_long(path);
  }

  std::string_view text_, hint_;
  const JsonStream& stream_;
  JsonTape tape_;
  std::vector<uint32_t> open_;
  size_t long_depth_ = 0;  // Of the array being streamed, or zero.
  size_t long_arrays_ = 0;
  size_t kept_text_ = 0;
};

}  // namespace

void AppendQuoted(std::string& out, std::string_view text) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (!std::ranges::all_of(text, is_plain)) {
    out += nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    return;
  }
  out += '"';
  out += text;
  out += '"';
}

std::string Quote(std::string_view text) {
  std::string quoted;
  AppendQuoted(quoted, text);
  return quoted;
}

std::string DescribePlace(std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  const auto starts_character = [](unsigned char byte) { return (byte & 0xC0) != 0x80; };
  return fmt::format(
      "line {}, column {}", std::ranges::count(before, '\n') + 1,
      std::ranges::count_if(before.substr(before.rfind('\n') + 1), starts_character) + 1);
}

void CheckUtf8(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return;
  try {
    static_cast<void>(nlohmann::json(text).dump());
  } catch (const nlohmann::json::type_error&) {
    Fail("{} is not UTF-8", Quote(text));
  }
}

std::string Unquote(std::string_view quoted) {
  const nlohmann::json parsed = nlohmann::json::parse(quoted, nullptr, false);
  if (!parsed.is_string()) Fail("a string is not closed, has a bad escape, or is not UTF-8");
  return parsed.get<std::string>();
}

void AppendFloat(std::string& out, double value) {
  const std::string digits = fmt::format("{}", value);
  out += digits;
  if (digits.find_first_of(".e") == std::string::npos) out += ".0";
}

const JsonTape::Token& Json::Expect(Kind expected) const {
  if (kind() != expected) Fail("expected {}, not {}", Describe(expected), Describe(kind()));
  return token();
}

int64_t Json::integer() const {
  if (kind() != Kind::kFloat) return Expect(Kind::kInteger).integer;
  const double value = token().real;
  if (value != std::trunc(value) || std::abs(value) >= 0x1p53) {  // There it may have been rounded.
    Fail("expected an integer of 64 bits, not {}", text());
  }
  return static_cast<int64_t>(value);
}

double Json::real() const {
  if (kind() == Kind::kInteger) return static_cast<double>(token().integer);
  const double value = Expect(Kind::kFloat).real;
  if (text().find_first_of(".eE") == std::string_view::npos) {
    Fail("the integer {} does not fit in 64 bits", text());
  }
  return value;
}

std::string_view Json::string() const {
  Expect(Kind::kString);
  return text();
}

std::optional<size_t> Json::streamed() const {
  return kind() == Kind::kStreamed ? std::optional<size_t>(token().integer) : std::nullopt;
}

absl::InlinedVector<Json, 8> Json::items() const {
  absl::InlinedVector<Json, 8> items;
  const uint32_t end = Expect(Kind::kArray).end;
  for (Json item(*tape_, index_ + 1); item.index_ < end; item = item.next()) items.push_back(item);
  return items;
}

absl::InlinedVector<std::pair<std::string_view, Json>, 8> Json::members() const {
  absl::InlinedVector<std::pair<std::string_view, Json>, 8> members;
  absl::flat_hash_set<std::string_view> seen;
  const uint32_t end = Expect(Kind::kObject).end;
  for (Json key(*tape_, index_ + 1); key.index_ < end; key = key.next().next()) {
    const bool is_alone = members.empty() && key.next().next().index_ == end;
    if (!is_alone && !seen.insert(key.text()).second) Fail("the key '{}' is repeated", key.text());
    members.emplace_back(key.text(), key.next());
  }
  return members;
}

void Json::FindFields(absl::Span<const std::string_view> keys,
                      absl::Span<std::optional<Json>> values) const {
  const uint32_t end = Expect(Kind::kObject).end;
  for (Json key(*tape_, index_ + 1); key.index_ < end; key = key.next().next()) {
    const auto* found = std::ranges::find(keys, key.text());
    if (found == keys.end()) {
      Fail("unknown key '{}'{}", key.text(), Suggest(key.text(), {keys.begin(), keys.end()}));
    }
    std::optional<Json>& value = values[found - keys.begin()];
    if (value) Fail("the key '{}' is repeated", key.text());
    value = key.next();
  }
}

std::optional<Json> Json::Find(std::string_view wanted) const {
  if (kind() != Kind::kObject) return std::nullopt;
  for (Json key(*tape_, index_ + 1); key.index_ < token().end; key = key.next().next()) {
    if (key.text() == wanted) return key.next();
  }
  return std::nullopt;
}

std::string Json::Dump() const {
  std::string out;
  AppendTo(out);
  return out;
}

void Json::AppendTo(std::string& out) const {
  switch (kind()) {
    case Kind::kNull:
      out += "null";
      return;
    case Kind::kBool:
      out += flag() ? "true" : "false";
      return;
    case Kind::kInteger:
      out += std::to_string(integer());
      return;
    case Kind::kFloat:
      out += text();
      return;
    case Kind::kString:
      return AppendQuoted(out, text());
    case Kind::kArray:
    case Kind::kObject:
    case Kind::kStreamed:
      break;
  }
  const bool is_object = kind() == Kind::kObject;
  out += is_object ? '{' : '[';
  size_t count = 0;
  for (Json part(*tape_, index_ + 1); part.index_ < token().end; part = part.next(), ++count) {
    if (count > 0) out += is_object && count % 2 == 1 ? ": " : ", ";
    part.AppendTo(out);
  }
  out += is_object ? '}' : ']';
}

JsonTape ParseJson(std::string_view text, const JsonStream& stream, std::string_view hint) {
  TapeRecorder recorder(text, stream, hint);
  nlohmann::json::sax_parse(text.begin(), text.end(), &recorder);
  // The library takes a zero byte for the end, and would skip whatever follows.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos)
    Fail("{}: a zero byte follows the JSON", DescribePlace(text, zero));
  return std::move(recorder).Finish();
}

}  // namespace graphopt
