# A conda environment on PATH would lend its Abseil and fmt to the system's spdlog. To build against
# one on purpose, name it in CMAKE_PREFIX_PATH.
macro(graphopt_need package target)
  if(NOT TARGET ${target}) # An enclosing project may build it itself.
    find_package(${package} CONFIG REQUIRED NO_SYSTEM_ENVIRONMENT_PATH)
  endif()
endmacro()

graphopt_need(absl absl::statusor)
graphopt_need(fmt fmt::fmt)
graphopt_need(nlohmann_json nlohmann_json::nlohmann_json)
graphopt_need(spdlog spdlog::spdlog)
if(NOT TARGET yaml-cpp)
  graphopt_need(yaml-cpp yaml-cpp::yaml-cpp)
endif()
set(yaml_library yaml-cpp::yaml-cpp)
if(NOT TARGET ${yaml_library}) # Before 0.8 it had no namespace.
  set(yaml_library yaml-cpp)
endif()
if(GRAPHOPT_CLI)
  graphopt_need(CLI11 CLI11::CLI11)
endif()
if(GRAPHOPT_TESTS)
  graphopt_need(GTest GTest::gmock)
endif()

set(public_libraries absl::status absl::statusor)
set(private_libraries absl::flat_hash_map absl::flat_hash_set absl::node_hash_map absl::node_hash_set
  absl::inlined_vector absl::span absl::strings fmt::fmt spdlog::spdlog ${yaml_library}
  ${CMAKE_DL_LIBS})
