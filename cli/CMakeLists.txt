gradkeel_module(cli/model PUBLIC common_yaml PRIVATE sidecar_placement)
gradkeel_module(cli/top PUBLIC common_yaml PRIVATE operator_kube operator_render)
gradkeel_module(cli PUBLIC operator_render common_gpu sidecar_launcher
  PRIVATE cli_model cli_top sidecar_transport common_crypto common_flags common_log)
gradkeel_program(gradkeel main.cc cli)

# `render` takes its defaults from the chart.
set(values_file ${PROJECT_SOURCE_DIR}/charts/gradkeel/values.yaml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${values_file})
file(READ ${values_file} values)
file(CONFIGURE OUTPUT generated/chart_values.h @ONLY
  CONTENT "#pragma once\ninline constexpr const char* kChartValues = R\"yaml(@values@)yaml\";\n")
target_include_directories(cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
