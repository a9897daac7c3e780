include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/graphopt)

set_target_properties(graphopt_plugin PROPERTIES EXPORT_NAME plugin)
install(TARGETS graphopt_plugin EXPORT graphopt-plugin)
install(TARGETS graphopt EXPORT graphopt-library)
if(GRAPHOPT_CUDA)
  install(TARGETS graphopt_cuda EXPORT graphopt-plugin)
endif()
if(GRAPHOPT_CLI)
  set_target_properties(graphopt_cli PROPERTIES EXPORT_NAME cli)
  install(TARGETS graphopt_cli EXPORT graphopt-plugin)
endif()
install(EXPORT graphopt-plugin NAMESPACE graphopt:: DESTINATION ${package_folder})
install(EXPORT graphopt-library NAMESPACE graphopt:: DESTINATION ${package_folder})
install(DIRECTORY include/ TYPE INCLUDE)

get_target_property(library_type graphopt TYPE)
configure_file(tools/cmake/graphopt-config.cmake.in package/graphopt-config.cmake @ONLY)
write_basic_package_version_file(package/graphopt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/graphopt-config.cmake
  ${PROJECT_BINARY_DIR}/package/graphopt-config-version.cmake tools/cmake/add_plugin.cmake
  DESTINATION ${package_folder})
