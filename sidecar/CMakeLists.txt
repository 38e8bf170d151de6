gradkeel_module(sidecar/telemetry PUBLIC common_worker common_gpu PRIVATE prometheus-cpp::core)

gradkeel_module(sidecar/peer/messages PUBLIC common_worker)
gradkeel_module(sidecar/peer PUBLIC sidecar_peer_messages PRIVATE common_crypto common_log)

# It watches collectives whoever carries them out, so it may know of no backend, and does no I/O.
gradkeel_module(sidecar/monitor PUBLIC sidecar_peer_messages)

gradkeel_module(sidecar/restart PUBLIC sidecar_peer_messages)

gradkeel_module(sidecar/snapshot PUBLIC sidecar_peer sidecar_telemetry PRIVATE common_log nlohmann_json::nlohmann_json)

gradkeel_module(sidecar/backend PUBLIC common_placement common_ipc PRIVATE sidecar_peer)
gradkeel_module(sidecar/backend/cpu PUBLIC sidecar_backend PRIVATE common_arithmetic)
gradkeel_module(sidecar/backend/nccl PUBLIC sidecar_backend common_cuda PRIVATE common_log)

gradkeel_module(sidecar/server PUBLIC sidecar_backend sidecar_monitor sidecar_restart sidecar_snapshot sidecar_telemetry
  sidecar_peer PRIVATE common_log)

gradkeel_forbid_link(sidecar_monitor "^sidecar_(backend.*|server|peer)$")

gradkeel_module(sidecar PRIVATE sidecar_server sidecar_backend_cpu sidecar_backend_nccl trainer_client
  common_archive common_arithmetic common_flags common_http common_log common_worker)
gradkeel_program(gradkeel-sidecar main.cc sidecar common_os)
