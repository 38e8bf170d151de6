# Everything that builds, lints, tests and demonstrates gradkeel. scripts/setup installs it.
name: gradkeel
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Compiler. The sysroot sets the oldest glibc that the programs run on.
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - ccache
  - make
  # Libraries
  - cli11
  - cpp-httplib=0.43
  - gtest
  - gmock
  - libhwy=1.4
  - nlohmann_json
  - openssl
  - prometheus-cpp=1.3
  - spdlog
  - yaml # libyaml, which reads YAML
  - yaml-cpp=0.8 # which writes it
  - zlib
  # CUDA driver API and NVML headers, and NCCL
  - cuda-version=12.9
  - cuda-crt-dev_linux-64
  - cuda-cudart-dev
  - cuda-driver-dev
  - cuda-nvml-dev
  - nccl
  - rdma-core # libibverbs, without which NCCL quietly uses TCP
  # Training
  - python=3.12
  - pytorch=2.13.*=cpu_generic*
  - scikit-learn
  # The private cluster
  - coredns
  - etcd=3.4
  - kubernetes-client=1.34
  - kubernetes-helm
  - kubernetes-node=1.34
  - kubernetes-server=1.34
  - prometheus=2
  # Linters and test tools
  - clang-22 # its headers, which clang-tidy needs
  - clang-tools=22
  - cloudpickle
  - cuda-sanitizer-api # compute-sanitizer, for make test-gpu
  - grpclib
  - mypy=1.20
  - pytest
  - psutil
  - pyyaml
  - ruff=0.16
  - shellcheck=0.11
