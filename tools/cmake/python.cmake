find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# In a wheel for Python 3.12 or later, the stable ABI makes one build serve them all.
file(GLOB extension_sources CONFIGURE_DEPENDS src/python/*.cc)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${extension_sources})
target_link_libraries(_core PRIVATE graphopt_objects graphopt_kernels)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY python)
if(GRAPHOPT_CUDA)
  target_link_libraries(_core PRIVATE graphopt_cuda)
  target_compile_definitions(_core PRIVATE GRAPHOPT_CUDA)
endif()

# Hidden visibility still exports templates of the standard library and of fmt, which would then
# bind to PyTorch's copies, or theirs to ours.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__core; local: *; };\n")
  target_link_options(_core PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
endif()

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION graphopt)
  if(GRAPHOPT_CUDA)
    install(TARGETS graphopt_cuda LIBRARY DESTINATION graphopt NAMELINK_SKIP)
    set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)
  endif()
  install(FILES include/graphopt/plugin.h DESTINATION graphopt/include/graphopt)
  install(DIRECTORY include/graphopt/plugin DESTINATION graphopt/include/graphopt)
  install(TARGETS graphopt_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
