// Records JSON on a tape. It reads punctuation, plain strings and integers, which is nearly all of
// a graph, and which nlohmann's lexer takes three times as long over. That library reads every
// other token, and words the errors.
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "formats/json_text.h"
#include "formats/scanner.h"
#include "ir/error.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

using Kind = JsonTape::Kind;

// Receives nlohmann's events, whose names it dictates.
struct ErrorFinder : nlohmann::detail::json_sax_acceptor<nlohmann::json> {
  std::string_view text, hint;

  bool parse_error(size_t position, const std::string& token,
                   const nlohmann::json::exception& error) const {
    std::string_view message = error.what();
    const bool has_place = message.find(", column ") < message.find(": ");
    message.remove_prefix(has_place ? message.find(": ") + 2 : message.find("] ") + 2);
    // The library echoes all that it has read since the last string, which need not be text.
    const std::string cause =
        absl::StrReplaceAll(std::string(message), {{fmt::format("; last read: '{}'", token), ""}});
    Fail("{}: {:.200}{}{}", DescribePlace(text, position - 1), cause, hint.empty() ? "" : ". ",
         hint);
  }
};

class Parser {
 public:
  Parser(std::string_view text, const JsonStream& stream, std::string_view hint)
      : text_(text),
        hint_(hint),
        stream_(stream),
        next_(WithoutByteOrderMark(text).data()),
        end_(text.data() + text.size()) {}

  JsonTape Parse() && {
    ReadValue(0);
    SkipSpace();
    if (next_ != end_) Refuse();
    return std::move(tape_);
  }

 private:
  [[noreturn]] void Refuse() const {
    ErrorFinder finder{{}, text_, hint_};
    nlohmann::json::sax_parse(text_.begin(), text_.end(), &finder);
    // The library takes a zero byte for the end.
    Fail("{}: a zero byte follows the JSON", DescribePlace(text_, text_.find('\0')));
  }

  template <class Predicate>
  std::string_view TakeWhile(const Predicate& predicate) {
    const char* stop = next_;
    while (stop != end_ && predicate(*stop)) ++stop;
    return {std::exchange(next_, stop), stop};
  }
  void SkipSpace() {
    TakeWhile([](char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; });
  }
  bool Take(char wanted) {
    SkipSpace();
    if (next_ == end_ || *next_ != wanted) return false;
    ++next_;
    return true;
  }
  void Expect(char wanted) {
    if (!Take(wanted)) Refuse();
  }

  uint32_t size() const { return static_cast<uint32_t>(tape_.tokens.size()); }
  void Push(Kind kind, std::string_view text = {}, int64_t integer = 0, double real = 0) {
    const uint32_t end = size() + 1;
    tape_.tokens.emplace_back() = {kind, end, tape_.text.size(), text.size(), integer, real};
    if (!text.empty()) tape_.text += text;
  }

  void ReadValue(int depth) {
    if (Take('"')) return ReadString();
    const bool is_object = Take('{');
    if (!is_object && !Take('[')) return ReadWord();
    if (depth >= kMaxNesting) Fail("the JSON is nested over {} levels deep", kMaxNesting);
    const uint32_t first = size();
    Push(is_object ? Kind::kObject : Kind::kArray);
    is_object ? ReadMembers(depth) : ReadItems(depth);
    tape_.tokens[first].end = size();
  }

  void ReadMembers(int depth) {
    if (Take('}')) return;
    keys_.emplace_back();
    do {
      keys_.back() = size();
      Expect('"');
      ReadString();
      Expect(':');
      ReadValue(depth + 1);
    } while (Take(','));
    keys_.pop_back();
    Expect('}');
  }

  void ReadItems(int depth) {
    const bool is_long = depth == std::ssize(keys_) && stream_.is_long && stream_.is_long(Path());
    const uint32_t kept_tokens = size();
    const size_t kept_text = tape_.text.size();
    if (!Take(']')) {
      do {
        ReadValue(depth + 1);
        if (!is_long) continue;
        stream_.on_item(long_arrays_, Json(tape_, kept_tokens));
        tape_.tokens.resize(kept_tokens);
        tape_.text.resize(kept_text);
      } while (Take(','));
      Expect(']');
    }
    if (!is_long) return;
    tape_.tokens.back().kind = Kind::kStreamed;
    tape_.tokens.back().integer = static_cast<int64_t>(long_arrays_++);
  }

  std::vector<std::string_view> Path() const {
    std::vector<std::string_view> path;
    path.reserve(keys_.size());
    for (const uint32_t key : keys_) path.push_back(Json(tape_, key).string());
    return path;
  }

  // After its opening quote.
  void ReadString() {
    const std::string_view plain = TakeWhile([](char c) { return IsPlainInString(c); });
    if (next_ != end_ && *next_ == '"') {
      ++next_;
      return Push(Kind::kString, plain);
    }
    bool is_escaped = false;
    TakeWhile(
        [&](char c) { return std::exchange(is_escaped, !is_escaped && c == '\\') || c != '"'; });
    Expect('"');
    Push(Kind::kString, ByLibrary({plain.data() - 1, next_}).get_ref<const std::string&>());
  }

  void ReadWord() {
    const std::string_view word = TakeWhile(
        [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '+' || c == '.'; });
    if (word == "null") return Push(Kind::kNull);
    if (word == "true" || word == "false") return Push(Kind::kBool, {}, word == "true" ? 1 : 0);
    int64_t integer = 0;
    const auto [stop, error] = std::from_chars(word.data(), next_, integer);
    if (error != std::errc() || stop != next_)
      return Push(Kind::kFloat, word, 0, ByLibrary(word).get<double>());
    const std::string_view digits = word.substr(word.starts_with('-') ? 1 : 0);
    if (digits.size() > 1 && digits.starts_with('0')) Refuse();
    Push(Kind::kInteger, {}, integer);
  }

  nlohmann::json ByLibrary(std::string_view token) const {
    nlohmann::json parsed = nlohmann::json::parse(token, nullptr, /*allow_exceptions=*/false);
    if (parsed.is_discarded()) Refuse();
    return parsed;
  }

  std::string_view text_, hint_;
  const JsonStream& stream_;
  const char *next_, *end_;
  JsonTape tape_;
  std::vector<uint32_t> keys_;  // Of the members that are being read.
  size_t long_arrays_ = 0;
};

}  // namespace

JsonTape ParseJson(std::string_view text, const JsonStream& stream, std::string_view hint) {
  return Parser(text, stream, hint).Parse();
}

}  // namespace graphopt
