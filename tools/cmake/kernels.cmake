# The casts are apart from the optimizer's objects, so that the command line never loads libhwy,
# which would add 5 ms to each start.
graphopt_need(hwy hwy::hwy)
file(GLOB kernel_sources CONFIGURE_DEPENDS src/kernels/cpu/*.cc)
add_library(graphopt_kernels OBJECT ${kernel_sources})
target_include_directories(graphopt_kernels PUBLIC src)
target_link_libraries(graphopt_kernels PUBLIC graphopt_plugin graphopt_warnings absl::status hwy::hwy)
# A fused multiply and add would round otherwise than the reference does.
target_compile_options(graphopt_kernels PRIVATE -ffp-contract=off)
