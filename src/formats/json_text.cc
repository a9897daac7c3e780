#include "formats/json_text.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "ir/error.h"

namespace graphopt {
namespace {

using Kind = JsonTape::Kind;

std::string_view Describe(Kind kind) {
  constexpr std::array<std::string_view, 8> kNames = {"null",      "true or false", "an integer",
                                                      "a number",  "a string",      "a list",
                                                      "an object", "a list"};
  return kNames[static_cast<size_t>(kind)];
}

}  // namespace

std::string Quote(std::string_view text) {
  if (std::ranges::all_of(text, IsPlainInString)) return fmt::format("\"{}\"", text);
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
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

std::string SpellFloat(double value) {
  std::string digits = fmt::to_string(value);
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  return digits;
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
      out += Quote(text());
      return;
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

}  // namespace graphopt
