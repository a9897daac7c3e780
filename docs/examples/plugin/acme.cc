#include "acme.h"

GRAPHOPT_PLUGIN(acme, registry) {
  registry
      .AddRules("fold_scale", "Scales a linear's weight in place of its input",
                {{"linear", acme::FoldScale}})
      .Before("batch")
      .OnlyIn("pre_grad")
      .Numerics("reassociating")
      .Option("allow_16_bits", false, "Also fold into weights that scaling may overflow or flush");
  acme::AddSnake(registry);
}
