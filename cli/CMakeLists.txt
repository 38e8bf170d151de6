gradkeel_module(cli/model PUBLIC common_yaml PRIVATE sidecar_placement)
gradkeel_module(cli PUBLIC operator_layout common_gpu
  PRIVATE cli_model sidecar_launcher sidecar_transport common_crypto common_flags common_log)
gradkeel_program(gradkeel main.cc cli)
