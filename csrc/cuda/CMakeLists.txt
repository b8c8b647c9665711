fdefast_backend(cuda)
set_source_files_properties(${FDEFAST_KERNELS} PROPERTIES LANGUAGE CUDA)
set_target_properties(cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                                      CUDA_VISIBILITY_PRESET hidden)
target_compile_options(cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr
                                    -Xcompiler=-Wall,-Wextra>)

# Cards older than these cannot load the library, so fdefast sends them down the torch path.
set(listing ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/cuda_architectures)
file(WRITE ${listing} "${CMAKE_CUDA_ARCHITECTURES}")
install(FILES ${listing} DESTINATION ${FDEFAST_PACKAGE})
