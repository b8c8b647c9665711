function(fdefast_cpu_backend name)
  fdefast_backend(${name} ${PROJECT_SOURCE_DIR}/csrc/collocation/kernels.cpp)
  target_sources(${name} PRIVATE mittag_leffler_op.cpp ${PROJECT_SOURCE_DIR}/csrc/graph/kernels.cpp)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno
                                         ${ARGN})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  fdefast_cpu_backend(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
  fdefast_cpu_backend(avx2 -mavx2 -mfma)
  fdefast_cpu_backend(baseline)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  fdefast_cpu_backend(neon)  # part of every 64-bit Arm processor
else()
  fdefast_cpu_backend(baseline)
endif()
