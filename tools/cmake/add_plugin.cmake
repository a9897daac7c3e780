# graphopt_add_plugin(NAME SOURCE...) builds libNAME.so, which exports only its entry point, so that
# plugins built against different releases do not share the wrapper's inline functions.
function(graphopt_add_plugin name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE graphopt::plugin)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()
