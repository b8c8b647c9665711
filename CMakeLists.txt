cmake_minimum_required(VERSION 3.24)
project(fdefast LANGUAGES CXX)

set(FDEFAST_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (where nvcc is found), ON or OFF")
set(FDEFAST_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "As CMAKE_CUDA_ARCHITECTURES")
option(FDEFAST_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FDEFAST_WERROR})

# The binaries form a package of their own, so that the source folder `fdefast/` finds them too
# when it hides the installed one.
set(FDEFAST_PACKAGE fdefast_native)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/${FDEFAST_PACKAGE})
file(GLOB FDEFAST_KERNELS CONFIGURE_DEPENDS csrc/kernels/*.cpp)

# A back end is every kernel compiled for one processor, as a library of its own: the linker can
# then never hand an AVX-512 copy of an inline function to baseline code.
function(fdefast_backend name)
  add_library(${name} MODULE ${FDEFAST_KERNELS} ${PROJECT_SOURCE_DIR}/csrc/core/registry.cpp ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "backend_" SUFFIX ".so")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc ${CMAKE_CURRENT_SOURCE_DIR})
  install(TARGETS ${name} LIBRARY DESTINATION ${FDEFAST_PACKAGE})
endfunction()

if(NOT FDEFAST_CUDA STREQUAL "OFF")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_ARCHITECTURES ${FDEFAST_CUDA_ARCHITECTURES})
    enable_language(CUDA)
    add_subdirectory(csrc/cuda)
  elseif(FDEFAST_CUDA STREQUAL "ON")
    message(FATAL_ERROR "FDEFAST_CUDA is ON, but no working nvcc was found")
  endif()
endif()
add_subdirectory(csrc/cpu)
add_subdirectory(csrc/bindings)
install(FILES csrc/bindings/bindings.pyi csrc/bindings/py.typed DESTINATION ${FDEFAST_PACKAGE})
