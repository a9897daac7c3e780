# The kernels are apart from the optimizer's objects. The command line takes them without libhwy,
# which would add 5 ms to each start.
graphopt_need(hwy hwy::hwy)
file(GLOB kernel_sources CONFIGURE_DEPENDS src/kernels/cpu/*.cc src/kernels/tiles/*.cc)
add_library(graphopt_kernels OBJECT ${kernel_sources})
target_include_directories(graphopt_kernels PUBLIC src)
target_link_libraries(graphopt_kernels PUBLIC graphopt_plugin graphopt_warnings absl::status hwy::hwy)
# A fused multiply and add would round otherwise than the reference does.
target_compile_options(graphopt_kernels PRIVATE -ffp-contract=off)
# Short loops that straddle a cache line run 2% slower.
target_compile_options(graphopt_kernels PRIVATE -falign-loops=64)

# So are the public classes that call them.
add_library(graphopt_region OBJECT src/api/region.cc src/api/runner.cc)
target_link_libraries(graphopt_region PRIVATE graphopt_objects)

if(GRAPHOPT_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # They are in nvcc.options, since CMake 3.22 cannot spell sm_100a.
  enable_language(CUDA)
  file(STRINGS src/kernels/cuda/nvcc.options architectures)
  # It is shared and holds CUDA's runtime, so that those who link it need no toolkit.
  add_library(graphopt_cuda SHARED src/kernels/cuda/casts.cu)
  add_library(graphopt::cuda ALIAS graphopt_cuda)
  set_target_properties(graphopt_cuda PROPERTIES EXPORT_NAME cuda CUDA_STANDARD 17
    CUDA_VISIBILITY_PRESET hidden SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_compile_options(graphopt_cuda PRIVATE ${architectures})
  target_include_directories(graphopt_cuda PRIVATE src)
  target_link_libraries(graphopt_cuda PUBLIC graphopt_plugin)
endif()
