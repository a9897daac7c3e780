#include "tests/runtime/generator.h"

#include <absl/strings/str_replace.h>
#include <fmt/ranges.h>

#include <array>

#include "runtime/body.h"

namespace graphopt {
namespace {

// $a and $b are earlier values, and $d and $e axes of $a. $k is a new width, and $l the last of $a.
// A weight has the shape of $a's last axis ($v), of its last two ($u), [$k, $l] ($w), [$l, $k] ($t)
// or [$k] ($c). $p permutes $a, $m merges two of its axes, and $x is a new operand like it.
constexpr auto kStatements = std::to_array<std::string_view>({
    "$y = linear($a, $w, $c)",
    "$y = linear($a, $w)",
    "$s = linear($a, $w, $c)  $y = relu($s)",
    "$y = matmul($a, $t)",
    "$y = matmul($a, $v)",
    "$y = addmm($c, $a, $t)",
    "$y = matmul($a, $b)",
    "$s = transpose($b, -1, -2)  $y = matmul($a, $s)",
    "$s = transpose($a, -1, -2)  $y = matmul($w, $s)",
    "$y = einsum(\"nij,kj->nki\", [$a, $w])",
    "$y = einsum(\"nij,nij->ni\", [$a, $x])",
    "$y = einsum(\"nij,ij->nj\", [$a, $u])",
    "$y = einsum(\"ij,kj->ik\", [$a, $b])",
    "$y = scaled_dot_product_attention($a, $x, $a, is_causal=True)",
    "$y = scaled_dot_product_attention($a, $b, $b)",
    "$y = add($a, $b)",
    "$y = sub($a, $v, alpha=2)",
    "$y = mul($a, $b)",
    "$y = mul($u, $a)",
    "$y = mul($a, $x)",
    "$s = exp($b)  $y = div($a, $s)",
    "$y = maximum($a, $x)",
    "$y = minimum($v, $a)",
    "$y = addcmul($v, $a, $b)",
    "$s = gt($b, 0.1)  $y = where($s, $a, $v)",
    "$s = le($a, $x)  $y = masked_fill($a, $s, 0.5)",
    "$y = relu($a)",
    "$y = tanh($a)",
    "$y = sigmoid($a)",
    "$y = silu($a)",
    "$y = gelu($a)",
    "$y = mish($a)",
    "$y = gelu($a, approximate=\"tanh\")",
    "$y = elu($a, 0.7)",
    "$y = leaky_relu($a, 0.2)",
    "$y = softplus($a, 2, 1)",
    "$y = hardtanh($a, -0.3, 0.4)",
    "$y = hardswish($a)",
    "$y = hardsigmoid($a)",
    "$y = clamp($a, -0.2, 0.6)",
    "$y = abs($a)",
    "$y = neg($a)",
    "$y = expm1($a)",
    "$y = pow($a, 3)",
    "$s = exp($a)  $y = pow($s, -0.5)",
    "$s = sigmoid($a)  $y = log($s)",
    "$s = exp($a)  $y = log1p($s)",
    "$s = exp($a)  $y = sqrt($s)",
    "$y = sum($a, [$d])",
    "$y = mean($a, [$d, $e], True)",
    "$y = amax($a, [$d])",
    "$y = amin($a, [$d], True)",
    "$y = linalg_vector_norm($a, 2, [$d])",
    "$y = softmax($a, $d)",
    "$y = log_softmax($a, $d)",
    "$y = layer_norm($a, [$l], $v, $v, 0.1)",
    "$y = layer_norm($a, [$l], None, None, 0.1)",
    "$y = rms_norm($a, [$l], $v, 0.1)",
    "$y = cat([$a, $b], $d)",
    "$y = cat([$a, $x, $a], $d)",
    "$y = stack([$a, $b], $d)",
    "$y = stack([$x, $a], -1)",
    "$y = permute($a, $p)",
    "$y = reshape($a, $m)",
    "$y = unsqueeze($a, $d)",
    "$y = select($a, $d, -1)",
    "$y = slice($a, $d, 1, 9, 2)",
    "$y, $s = chunk($a, 2, $d)",
    "$s, $y = unbind($a, $d)",
    "$y = detach($a)",
    "$y = clone($a)",
    "$s = unsqueeze($a, 0)  $y = expand($s, $r)",
});

class Generator {
 public:
  explicit Generator(std::mt19937& rng) : rng_(rng) {}

  std::string Run() {
    Shape shape = {Size::Of({"n"}), Width()};
    while (shape.size() < 4 && Below(2) == 0) shape.push_back(Width());
    values_.push_back({AddInput(inputs_, shape), shape});
    for (size_t wanted = 2 + Below(10); values_.size() < wanted;) TryStatement();
    const std::string ending =
        fmt::format("r = mul({}, 1.5)  s = neg({})", values_.back().name, Pick().name);
    return Text(inputs_, calls_ + ending, "r, s");
  }

 private:
  struct Named {
    std::string name;
    Shape shape;
  };

  static std::string Text(std::string_view inputs, std::string_view calls,
                          std::string_view results) {
    return fmt::format("graph({}) {{\n{}\nreturn {} }}", inputs, calls, results);
  }

  size_t Below(size_t limit) { return rng_() % limit; }
  int64_t Width() { return static_cast<int64_t>(1 + Below(Below(6) == 0 ? 40 : 5)); }
  const Named& Pick() { return Below(2) == 0 ? values_.back() : values_[Below(values_.size())]; }

  std::string AddInput(std::string& inputs, const Shape& shape) {
    std::string name = fmt::format("in{}", names_++);
    inputs += fmt::format("{}: f32{}{}, ", name, ToString(shape), Below(5) == 0 ? "" : " grad");
    return name;
  }

  std::string Merged(Shape shape) {
    if (const size_t axis = Below(shape.size()); axis > 0) {
      shape[axis - 1] *= shape[axis];
      shape.erase(shape.begin() + axis);
    }
    std::ranges::replace_if(shape, [](const Size& size) { return !size.is_constant(); }, -1);
    if (Below(4) == 0) std::ranges::shuffle(shape, rng_);
    return ToString(shape);
  }

  void TryStatement() {
    std::string inputs = inputs_, statement(kStatements[Below(kStatements.size())]);
    const auto [a, shape] = Pick();
    const Size k = Width(), &last = shape.back();
    const Shape two(shape.end() - std::min<ptrdiff_t>(std::ssize(shape), 2), shape.end());
    for (const auto& [key, sizes] :
         std::initializer_list<std::pair<const char*, Shape>>{{"$v", {last}},
                                                              {"$u", two},
                                                              {"$w", {k, last}},
                                                              {"$t", {last, k}},
                                                              {"$c", {k}},
                                                              {"$x", shape}}) {
      if (statement.find(key) != std::string::npos)
        absl::StrReplaceAll({{key, AddInput(inputs, sizes)}}, &statement);
    }
    Shape order(shape.size()), repeated(shape.size() + 1, -1);
    for (int64_t axis = 0; axis < std::ssize(order); ++axis) order[axis] = axis;
    std::ranges::shuffle(order, rng_);
    repeated[0] = 3;
    const std::string name = fmt::format("v{}", names_++);
    absl::StrReplaceAll({{"$y", name},
                         {"$s", name + "s"},
                         {"$a", a},
                         {"$b", Pick().name},
                         {"$l", last.ToString()},
                         {"$d", order.front().ToString()},
                         {"$e", order.back().ToString()},
                         {"$p", ToString(order)},
                         {"$m", Merged(shape)},
                         {"$r", ToString(repeated)}},
                        &statement);
    try {
      const Type result = tiles::Body(Text(inputs, calls_ + statement, name)).results()[0];
      if (tiles::View::Dense(0, tiles::ExtentsOf(result)).count() > 400) return;
      values_.push_back({name, result.shape});
      inputs_ = std::move(inputs);
      calls_ += statement + "\n";
    } catch (const Error&) {
      return;
    }
  }

  std::mt19937& rng_;
  std::string inputs_, calls_;
  std::vector<Named> values_;
  int names_ = 0;
};

}  // namespace

std::string GenerateBody(std::mt19937& rng) {
  while (true) {
    std::string text = Generator(rng).Run();
    if (std::ranges::any_of(tiles::Body(text).results(), &Type::requires_grad)) return text;
  }
}

}  // namespace graphopt
