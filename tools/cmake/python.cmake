find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS src/python/core.cc src/python/op_schemas.cc)
target_link_libraries(_core PRIVATE graphopt graphopt_internals)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY python)
install(TARGETS _core LIBRARY DESTINATION graphopt)
