gradkeel_module(cli PUBLIC operator_layout common_gpu
  PRIVATE sidecar_launcher sidecar_transport common_crypto common_flags common_log)
gradkeel_program(gradkeel main.cc cli)
