fdefast_backend(cuda)
set_source_files_properties(${FDEFAST_KERNELS} PROPERTIES LANGUAGE CUDA)
set_target_properties(cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                                      CUDA_VISIBILITY_PRESET hidden)
target_compile_options(cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr
                                    -Xcompiler=-Wall,-Wextra>)

# Older cards cannot load this library, so fdefast sends them down the torch path.
string(REGEX MATCHALL "[0-9]+" numbers "${CMAKE_CUDA_ARCHITECTURES}")
list(SORT numbers COMPARE NATURAL)
list(APPEND numbers 0)  # for "native" and "all"
list(GET numbers 0 lowest)
file(WRITE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/lowest_cuda_architecture ${lowest})
install(FILES ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/lowest_cuda_architecture DESTINATION ${FDEFAST_PACKAGE})
