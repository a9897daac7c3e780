#include "formats/scanner.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "formats/json_text.h"
#include "ir/error.h"
#include "ir/limits.h"
#include "ir/long_sizes.h"
#include "ops/binding.h"

namespace graphopt {
namespace {

bool IsDigit(char c) { return c >= '0' && c <= '9'; }

// Bytes past ASCII count as letters, so that names may be in any script.
bool IsWordPart(char c) {
  const auto byte = static_cast<unsigned char>(c);
  return std::isalnum(byte) != 0 || c == '_' || byte >= 0x80;
}

class SizeParser {
 public:
  SizeParser(Scanner& scanner, const Symbols& symbols) : in_(scanner), symbols_(symbols) {}

  Size Sum() {
    Shape terms = {Term()};
    while (in_.Peek() == '+' || in_.Peek() == '-') {
      const int sign = in_.Peek() == '+' ? 1 : -1;
      in_.Expect(sign > 0 ? "+" : "-");
      terms.push_back(Term() * sign);
    }
    return graphopt::Sum(std::move(terms));
  }

 private:
  Size Term() {
    Size term = Power();
    for (int divisions = 0; divisions < kMaxNesting;) {
      if (in_.Take("*")) {
        term *= Power();
        continue;
      }
      if (in_.Take("//")) {
        term = FloorDiv(term, Power());
      } else if (in_.Take("%")) {
        term = Mod(term, Power());
      } else {
        return term;
      }
      ++divisions;
    }
    Fail("a size has over {} divisions", kMaxNesting);
  }

  Size Power() {
    const Scanner::Nested nested(in_);
    if (in_.Take("-9223372036854775808")) return INT64_MIN;  // Its digits alone would not fit.
    if (in_.Take("-")) return Power() * -1;
    Size base = Primary();
    if (!in_.Take("**")) return base;
    const Size exponent = Power();
    if (exponent.is_constant() && exponent.constant() >= 64 && base.is_constant() &&
        std::abs(base.Estimate()) > 1)
      Fail("the size {}**{} overflows 64 bits", base, exponent);
    if (!exponent.is_constant() || exponent.constant() < 0 || exponent.constant() >= 64) {
      return Size::Opaque(fmt::format("pow({}, {})", base, exponent));
    }
    return Product(Shape(exponent.constant(), base));
  }

  Size Primary() {
    if (in_.Take("(")) {
      Size inner = Sum();
      in_.Expect(")");
      return inner;
    }
    if (IsDigit(in_.Peek())) return in_.Integer();
    if (in_.PeekIdentifier().empty()) in_.Expected("a size");
    const std::string_view name = in_.Identifier();
    if (in_.Peek() == '(') return Function(name);
    const auto declared = symbols_.find(name);
    if (declared == symbols_.end()) return Size::Of(Symbol{std::string(name)});
    const Symbol& symbol = declared->second;
    return symbol.max == symbol.min ? Size(symbol.min) : Size::Of(symbol);
  }

  Size Function(std::string_view name) {
    const bool is_min = name == "min" || name == "Min";
    if (!is_min && name != "max" && name != "Max") {
      return Size::Opaque(fmt::format("{}{}", name, in_.Parenthesized()));
    }
    in_.Expect("(");
    Size extreme = Sum();
    for (int count = 0; in_.Take(","); ++count) {
      if (count == kMaxNesting) Fail("a size has over {} arguments in one {}", kMaxNesting, name);
      extreme = is_min ? Min(extreme, Sum()) : Max(extreme, Sum());
    }
    in_.Expect(")");
    return extreme;
  }

  Scanner& in_;
  const Symbols& symbols_;
};

}  // namespace

char Scanner::Peek() {
  if (position_ != skipped_to_) token_end_ = position_;
  for (skipped_to_ = position_; position_ < text_.size(); skipped_to_ = position_) {
    const char next = text_[position_];
    if (next == '#') {
      position_ = std::min(text_.size(), text_.find_first_of("\n\r", position_));
    } else if (std::isspace(static_cast<unsigned char>(next)) != 0) {
      ++position_;
    } else {
      return next;
    }
  }
  return '\0';
}

bool Scanner::Take(std::string_view token) {
  Peek();
  const bool matches = IsWordPart(token.front()) ? PeekIdentifier() == token
                                                 : text_.substr(position_).starts_with(token);
  if (matches) position_ += token.size();
  return matches;
}

void Scanner::Expect(std::string_view token) {
  if (!Take(token)) Expected(fmt::format("'{}'", token));
}

std::string_view Scanner::PeekIdentifier() {
  if (IsDigit(Peek())) return {};
  const std::string_view rest = text_.substr(position_);
  return rest.substr(0, std::ranges::find_if_not(rest, IsWordPart) - rest.begin());
}

std::string_view Scanner::Identifier() {
  const std::string_view word = PeekIdentifier();
  if (word.empty()) Expected("a name");
  CheckUtf8(word);
  position_ += word.size();
  return word;
}

std::string Scanner::String() {
  if (Peek() != '"') Expected("a string");
  size_t end = position_ + 1;
  while (end < text_.size() && text_[end] != '"') end += text_[end] == '\\' ? 2 : 1;
  std::string text = Unquote(text_.substr(position_, end + 1 - position_));
  position_ = end + 1;
  return text;
}

Arg Scanner::Number() {
  Peek();
  const char* begin = text_.data() + position_;
  const char* limit = text_.data() + text_.size();
  int64_t integer = 0;
  double real = 0;
  const std::from_chars_result as_integer = std::from_chars(begin, limit, integer);
  const std::from_chars_result as_real = std::from_chars(begin, limit, real);
  const bool is_integer = as_integer.ptr == as_real.ptr;
  if ((is_integer ? as_integer.ec : as_real.ec) != std::errc()) Expected("a number of 64 bits");
  position_ += as_real.ptr - begin;
  return is_integer ? Arg(integer) : Arg(real);
}

int64_t Scanner::Integer() {
  const Arg number = Number();
  const std::optional<int64_t> whole = AsWholeNumber(number);
  if (!whole) Fail("expected an integer, not {}", number.get<Float>().value);
  return *whole;
}

std::string_view Scanner::Parenthesized() {
  Expect("(");
  const size_t begin = position_ - 1;
  for (int open = 1; open > 0; ++position_) {
    if (position_ == text_.size()) Expected("')'");
    if (text_[position_] == '(') ++open;
    if (text_[position_] == ')') --open;
  }
  const std::string_view text = text_.substr(begin, position_ - begin);
  CheckUtf8(text);
  return text;
}

Scanner::Nested::Nested(Scanner& scanner) : depth_(scanner.depth_) {
  if (++depth_ > kMaxNesting) Fail("it is nested over {} levels deep", kMaxNesting);
}

size_t Scanner::TokenStart() {
  Peek();
  return position_;
}

size_t Scanner::TokenEnd() {
  Peek();
  return token_end_;
}

void Scanner::SkipCharacter() {
  if (!AtEnd()) ++position_;
}

void Scanner::Expected(std::string_view what) {
  if (AtEnd()) Fail("expected {}, but the text ends", what);
  const std::string_view word = PeekIdentifier();
  CheckUtf8(word);
  Fail("expected {}, not '{}'", what, word.empty() ? text_.substr(position_, 1) : word);
}

std::string Scanner::Where() const { return DescribePlace(text_, position_); }

std::string_view WithoutByteOrderMark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

bool IsIdentifier(std::string_view text) {
  return !text.empty() && !IsDigit(text.front()) && std::ranges::all_of(text, IsWordPart);
}

std::string WithoutTorch(std::string_view name) {
  constexpr std::string_view kPrefix = "torch.";
  while (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
  return std::string(name);
}

Size ScanSize(Scanner& scanner, const Symbols& symbols) {
  return SizeParser(scanner, symbols).Sum();
}

Size ParseSize(std::string_view text, const Symbols& symbols) {
  return At([&] { return fmt::format("the size '{:.200}'", text); },
            [&] {
              Scanner scanner(text);
              Size size = ScanSize(scanner, symbols);
              if (!scanner.AtEnd()) scanner.Expected("an operator");
              return size;
            });
}

}  // namespace graphopt
