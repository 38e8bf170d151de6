gradkeel_module(cli/model PUBLIC common_yaml common_placement)

gradkeel_module(cli/cluster PUBLIC operator_render PRIVATE operator_state common_archive common_crypto common_flags)
gradkeel_module(cli/top PUBLIC cli_cluster common_worker common_yaml PRIVATE operator_kube operator_render)
gradkeel_module(cli/job PUBLIC operator_render PRIVATE common_flags operator_kube)
gradkeel_module(cli/records PUBLIC common_yaml)
gradkeel_module(cli/local PUBLIC cli_job cli_records common_gpu trainer_launcher
  PRIVATE cli_top sidecar_peer common_crypto common_http)
gradkeel_module(cli/commands PUBLIC cli_local cli_cluster PRIVATE cli_model cli_top common_flags common_log)
gradkeel_program(gradkeel main.cc cli_commands)

# `render` takes its defaults from the chart.
set(values_file ${PROJECT_SOURCE_DIR}/charts/gradkeel/values.yaml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${values_file})
file(READ ${values_file} values)
file(CONFIGURE OUTPUT generated/chart_values.h @ONLY
  CONTENT "#pragma once\ninline constexpr const char* kChartValues = R\"yaml(@values@)yaml\";\n")
target_include_directories(cli_job PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
