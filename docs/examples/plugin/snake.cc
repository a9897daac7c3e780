#include <cmath>

#include "acme.h"

namespace acme {

// The activation x + sin(a * x)^2 / a.
void AddSnake(Registry& registry) {
  registry.AddOp("acme::snake(Tensor x, float a=1.0) -> Tensor")
      .Typed([](const Call& call) -> std::vector<TensorType> {
        if (!call["x"].is_floating()) Fail("it takes floats, not " + call["x"].dtype());
        return {Like(call["x"])};
      })
      .TakesAnyStrides()
      .Evaluated([](const Evaluation& call) {
        const double a = call["a"].number();
        Elements elements = call.Read(call["x"]);
        for (double& x : elements) x += std::pow(std::sin(a * x), 2) / a;
        call.Return(elements);
      })
      .Batched([](Builder& builder, const Siblings& siblings) {
        return builder.Emit("acme.snake", {siblings.Stacked("x"), siblings["a"]});
      });
}

}  // namespace acme
