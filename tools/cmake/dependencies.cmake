# A conda environment on PATH would lend its Abseil and fmt to the system's spdlog. To build against
# one on purpose, name it in CMAKE_PREFIX_PATH.
set(system_only CONFIG REQUIRED NO_SYSTEM_ENVIRONMENT_PATH)
find_package(absl ${system_only})
find_package(fmt ${system_only})
find_package(nlohmann_json ${system_only})
find_package(spdlog ${system_only})
find_package(CLI11 ${system_only})
if(GRAPHOPT_TESTS)
  find_package(GTest ${system_only})
endif()

# What the library's own sources, and its tests, compile with.
add_library(graphopt_internals INTERFACE)
target_include_directories(graphopt_internals INTERFACE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
target_link_libraries(graphopt_internals INTERFACE
  graphopt_warnings absl::flat_hash_map absl::flat_hash_set absl::node_hash_map absl::node_hash_set
  absl::inlined_vector absl::span absl::strings fmt::fmt nlohmann_json::nlohmann_json spdlog::spdlog)
